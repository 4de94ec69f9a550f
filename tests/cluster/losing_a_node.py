"""A driver that samples without a pause, while test_ray.py does to the second node what it asks."""

import time
import warnings

import numpy as np
import pytest
import ray
from scipy import stats

import tensord
import tensord.ray

ray.init()
tensord.ray.init()
far = ray.remote(resources={"node1": 1})(lambda function: function())
print("please join", flush=True)
far_node = ray.get(far.remote(lambda: ray.get_runtime_context().get_node_id()))
buffer = tensord.ray.replay_buffer("replay", 100, sampler="prioritized", alpha=1, patience=3)
buffer.extend({"x": np.arange(10)}, priority=np.arange(2.0, 12))
ray.get(far.remote(lambda: buffer.extend({"x": np.arange(10, 20)}, priority=1.0)))
only_far = tensord.ray.replay_buffer("far", 10, nodes=[far_node], patience=3)
assert len(only_far) == 0
far_handle = far.remote(lambda: tensord.ray.store().tensordict({"x": 1}))
ray.wait([far_handle])
batches = buffer.batches(64)


def sample_until(condition):
    end = time.monotonic() + 120
    while not condition(batch := next(batches)):
        assert time.monotonic() < end
        buffer.update_priorities(batch.ids, np.where(batch["x"] < 10, batch["x"] + 2.0, 1))
        assert len(buffer.sample(64)) == 64
    return batch


def lose(request):
    before = sample_until(lambda batch: not buffer.lost and batch["x"].max() >= 10)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        print(request, flush=True)
        sample_until(lambda _: buffer.lost)
    (report,) = [str(w.message) for w in caught if w.category is tensord.ray.ShardLost]
    assert f"goes on without its shard on node {far_node[:8]} at 10.213.0.2" in report
    assert buffer.lost == buffer.stats()["lost"] == [far_node]
    assert len(buffer) == 10

    buffer.update_priorities(before.ids, np.where(before["x"] < 10, before["x"] + 2.0, 50))
    batch = buffer.sample(20_000, beta=1, seed=0)
    chances = np.arange(2, 12) / 65
    assert stats.chisquare(np.bincount(batch["x"]), 20_000 * chances).pvalue > 1e-4
    np.testing.assert_allclose(batch.weights, 2 / (batch["x"] + 2), 1e-6)


lose("please unplug")
print("please plug in", flush=True)
lose("please kill")

with warnings.catch_warnings(action="ignore"), pytest.raises(tensord.Deserted, match="every shard"):
    only_far.sample()
with pytest.raises(tensord.Deserted, match=r"the store of node .* at 10.213.0.2 is lost"):
    ray.get(far_handle)["x"]
print("reached the end")
