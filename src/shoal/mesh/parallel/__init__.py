"""Pipeline, tensor and data parallelism on a mesh."""
