"""The control plane: the coordinator's requests to workers, and the graphs and weights that it sends them."""
