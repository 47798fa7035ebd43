"""The compiler, from a graph to a plan of kernel launches: passes, lowering, fusion and memory planning."""
