"""Chat templates. They are code that comes with a model, so they run in a sandbox with resource limits."""
