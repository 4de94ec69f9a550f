"""Measures, on the first of two nodes, the fields of cluster_estimate.Costs."""

import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from cluster_estimate import ROWS_ASKED
from harness import cpu_of

MOVED_BYTES = 256 << 20
REPEATS = 5
DRAWS = 1000


def traffic() -> tuple[int, int]:
    """The bytes that this node has received and sent, with their headers."""
    counts = re.findall("eth0:(.*)", Path("/proc/net/dev").read_text())[0].split()
    return int(counts[0]), int(counts[8])


def rate_of(move: Callable[[int], Any]) -> float:
    seconds = []
    for number in range(REPEATS):
        start = time.perf_counter()
        move(number)
        seconds.append(time.perf_counter() - start)
    return MOVED_BYTES / statistics.median(seconds)


def under_torchrun() -> dict[str, float]:
    """Only the first rank returns figures."""
    import torch.distributed as dist

    import tensord.distributed
    from workloads import random_arrays

    dist.init_process_group("gloo")
    is_first, costs = dist.get_rank() == 0, {}
    with tensord.launch() as store:
        for name in ("control", "images"):
            row_bytes = sum(array.nbytes for array in random_arrays(name, 1).values())
            arrays = random_arrays(name, MOVED_BYTES // row_bytes)
            shards = tensord.distributed.shard(store, name, lambda *_, arrays=arrays: arrays)
            before, _ = traffic()
            costs[f"exchange_{name}"] = rate_of(shards.exchange)
        costs["exchange_share"] = (traffic()[0] - before) / REPEATS / MOVED_BYTES
        costs["image_bytes"] = row_bytes
        costs["broadcast"] = rate_of(
            lambda _: tensord.distributed.broadcast(store, "copy", shards.local)
        )
    dist.destroy_process_group()
    return costs if is_first else {}


def under_ray(contest: Any) -> dict[str, float]:
    import ray

    import tensord.ray

    keeper = tensord.ray._cluster.keeper_of(contest.there)

    def there(function: Callable[[tensord.Store], Any]) -> Any:
        return ray.get(keeper.run.remote(function))

    def spent() -> np.ndarray[Any, Any]:
        theirs = there(lambda store: time.process_time() + cpu_of(store.pid))
        return np.array([sum(traffic()), time.process_time(), theirs])

    def cost_of(call: Callable[[], Any], name: str) -> dict[str, float]:
        before = spent()
        for _ in range(DRAWS):
            call()
        names = (f"{name}_{what}" for what in ("bytes", "learner_cpu", "shard_cpu"))
        return dict(zip(names, ((spent() - before) / DRAWS).tolist(), strict=True))

    status = there(lambda _: Path("/proc/self/status").read_text())
    costs = {"keeper_bytes": 1024.0 * int(re.findall(r"RssAnon:\s*(\d+)", status)[0])}
    with tensord.launch() as store:
        plain = store.replay_buffer(None, len(contest.steps["reward"]), sampler="prioritized")
        plain.extend(contest.steps)
        costs["row_bytes"] = store.stats()["used_bytes"] / len(plain)
    buffer = contest.ours(contest.there, sampler="prioritized")
    ids = buffer.sample(4).ids
    costs |= cost_of(lambda: buffer.sample(ROWS_ASKED), "draw")
    costs |= cost_of(lambda: buffer.update_priorities(ids, 1.0), "update")

    like = {"x": np.zeros(MOVED_BYTES, np.uint8)}
    handles = [tensord.ray.store().zeros(like) for _ in range(REPEATS)]
    costs["handle"] = rate_of(
        lambda _: contest.on(contest.there, lambda td: td["x"].size, handles.pop())
    )
    return costs
