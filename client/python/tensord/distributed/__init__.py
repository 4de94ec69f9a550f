"""Datasets that span the nodes of a torch.distributed job. docs/cluster.md is the manual."""

from tensord._libraries import needing

with needing("tensord.distributed", "torch", "torch"):
    import torch.distributed  # noqa: F401

from tensord.distributed._broadcast import broadcast
from tensord.distributed._loader import ShardedLoader
from tensord.distributed._shards import Shards, shard

__all__ = ["ShardedLoader", "Shards", "broadcast", "shard"]
