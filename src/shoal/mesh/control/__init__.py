"""The control plane: the coordinator's requests to nodes, and the graphs and weights that it ships."""
