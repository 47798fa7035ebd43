"""Tokenizers, built from a Hugging Face folder or GGUF metadata, and streaming detokenization."""
