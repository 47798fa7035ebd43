"""Holds a reply to a JSON schema, a grammar or the syntax of tool calls, with llguidance."""
