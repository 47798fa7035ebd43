"""Pipeline, tensor and data parallelism."""
