"""Kernel templates, scheduled for SIMD cores."""
