"""The part of ../test_reference.py that needs Ray."""

import tensord.ray
from manual import exports, is_rays, members, python_reference


def test_the_python_reference_is_the_package():
    public = exports(tensord.ray) | members("sharded", tensord.ray.ShardedReplayBuffer)
    assert {name: each for name, each in python_reference().items() if is_rays(name)} == public
