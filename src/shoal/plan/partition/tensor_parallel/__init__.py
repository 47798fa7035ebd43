"""Tensor parallelism: a pass that makes of one graph a graph for each rank of a team.

Products with weights are divided by columns, whatever follows stays divided for as long as it can, which
takes attention by heads, and the next product takes those columns as its rows. Its partial results are then
joined. Everything else, such as a residual stream, is computed by every rank.
"""

from shoal.plan.partition.tensor_parallel.propagation import Region, regions
from shoal.plan.partition.tensor_parallel.shard_graphs import deal, shards

__all__ = ["Region", "deal", "regions", "shards"]
