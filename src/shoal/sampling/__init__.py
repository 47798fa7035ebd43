"""Sampling tokens from logits, in the engine or on the last stage of a pipeline."""
