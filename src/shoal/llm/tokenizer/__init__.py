"""Text to token ids and back, from the files of a Hugging Face folder or of GGUF."""
