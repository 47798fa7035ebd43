"""The HTTP server of `shoal serve`: one adapter for each API over the engine, and the chat page."""
