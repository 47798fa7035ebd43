"""Model architectures, written as ordinary graph code that goes through the same compiler as any other."""

from shoal.models.dit import DiT

__all__ = ["DiT"]
