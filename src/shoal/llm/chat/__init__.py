"""Chat templates, which are untrusted code from a model's files and run in a sandbox with limits."""
