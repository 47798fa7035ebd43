"""Partitioning a graph: into pipeline stages, tensor-parallel shards, or the shards of one op."""
