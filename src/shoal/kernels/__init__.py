"""Kernel generation: the kernel language, specs of what kernels compute, and their CPU and GPU schedules."""
