"""Kernel fusion: which operations share a kernel, and the order in which kernels launch."""
