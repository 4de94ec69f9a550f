"""A store on each node of a Ray cluster. docs/cluster.md is the manual."""

from tensord._libraries import needing

with needing("tensord.ray", "Ray", "ray"):
    import ray  # noqa: F401

from tensord.ray import _handles
from tensord.ray._calls import ShardLost
from tensord.ray._cluster import store
from tensord.ray._dataset import from_dataset
from tensord.ray._keeper import init, shutdown
from tensord.ray._replay import ShardedReplayBuffer, replay_buffer

__all__ = [
    "ShardLost",
    "ShardedReplayBuffer",
    "from_dataset",
    "init",
    "replay_buffer",
    "shutdown",
    "store",
]

_handles.register()
