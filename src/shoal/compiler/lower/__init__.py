"""Lowering: from a graph's nodes to buffers, layouts and ops for the fuser."""
