"""Lowering: from a graph's nodes to buffers, layouts and operations for the fuser."""
