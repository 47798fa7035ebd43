"""Code generation that the CPU and GPU schedules share."""
