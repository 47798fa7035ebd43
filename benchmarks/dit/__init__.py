"""The DiT training step benchmark. Shoal and PyTorch have a module each, so a process imports only one."""
