"""Serving on a mesh whose nodes come and go: several instances of a model, and a router over them."""
