"""Kernel specs: what each kernel computes, as plain data that the CPU and GPU schedules turn into code."""
