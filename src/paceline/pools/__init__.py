"""Internal. Calls functions in worker processes, on this machine or a Dask cluster.

It imports nothing heavy, so that Dask's scheduler and workers never load PyTorch themselves.
"""

from paceline.pools.cluster import ClusterPool
from paceline.pools.local import InlinePool, LocalPool, Pool, count_cores

__all__ = ["ClusterPool", "InlinePool", "LocalPool", "Pool", "count_cores"]
