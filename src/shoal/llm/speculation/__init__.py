"""Speculative decoding: cheap guesses of the next tokens, which the model checks in one step."""
