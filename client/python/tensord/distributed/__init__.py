"""Datasets that span the nodes of a torch.distributed job. docs/cluster.md is the manual."""

from tensord._formats.libraries import MissingLibrary

try:
    import torch.distributed  # noqa: F401
except ImportError as error:
    raise MissingLibrary(
        f"tensord.distributed needs torch ({error}): pip install 'tensord[torch]'"
    ) from error

from tensord.distributed._broadcast import broadcast
from tensord.distributed._loader import ShardedLoader
from tensord.distributed._shards import Shards, shard

__all__ = ["ShardedLoader", "Shards", "broadcast", "shard"]
