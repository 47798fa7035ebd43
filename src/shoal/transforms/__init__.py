"""Automatic differentiation and vmap, for graphs and Python functions. Each op defines its own rules."""
