"""The sharded replay buffer beside plain tensord and TorchRL's Ray buffer, from a Ray driver."""

import itertools
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import ray
import torch
from tensordict import TensorDict
from torchrl import data

import tensord
import tensord.ray
from harness import Row
from workloads import random_arrays

ROWS, BATCH = 200_000, 256  # rows in all, on either side
STREAM = 100  # batches


class Contest:
    """Control rows, as torch tensors on both sides."""

    def __init__(self) -> None:
        self.store = tensord.ray.store("torch")
        self.here = ray.get_runtime_context().get_node_id()
        (self.there,) = {node["NodeID"] for node in ray.nodes()} - {self.here}
        self.steps = {k: torch.as_tensor(a) for k, a in random_arrays("control", ROWS).items()}
        self.steps["reward"] = torch.arange(ROWS).float()  # by which a sample is checked
        # Copies, since the peer would send the whole tensor that a view is of.
        self.some = [{key: t[at].clone() for key, t in self.steps.items()} for at in range(64)]
        self.priorities = torch.rand(BATCH) + 0.1
        self.names = map(str, itertools.count())

    def on(self, node: str, function: Callable[..., Any], *arguments: Any) -> Any:
        place = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, False)
        task = ray.remote(scheduling_strategy=place)(function)
        return ray.get(task.remote(*arguments))

    def ours(self, *places: str, sampler: str = "uniform") -> Any:
        name = next(self.names)
        buffer = tensord.ray.replay_buffer(name, ROWS, None, sampler, nodes=places, arrays="torch")
        parts = self.store.tensordict(self.steps, [ROWS]).chunk(len(places))
        for node, part in zip(places, parts, strict=True):
            self.on(node, lambda rows: rows.store[name].extend(rows), part._with_framework(0))
        return buffer

    def theirs(self, node: str, transport: str, is_prioritized: bool = False) -> Any:
        logging.getLogger("torchrl").setLevel(logging.WARNING)  # it would print into the table
        sampler = partial(data.PrioritizedSampler, ROWS, 0.6, 0.4) if is_prioritized else None
        place = {"num_cpus": 0, "resources": {"node0" if node == self.here else "node1": 1}}
        buffer = data.RayReplayBuffer(
            replay_buffer_cls=data.TensorDictReplayBuffer if is_prioritized else data.ReplayBuffer,
            storage=partial(data.LazyTensorStorage, ROWS),
            sampler=sampler,
            batch_size=BATCH,
            remote_config=place,
            transport=transport,
        )
        ray.get(buffer._rb.extend.remote(TensorDict(self.steps, [ROWS])))
        return buffer

    def check(self, *sides: Any) -> None:
        for batch in sides:
            rows = batch["reward"].long()
            assert len(rows) == BATCH
            assert all((batch[key] == leaf[rows]).all() for key, leaf in self.steps.items())

    def adding(self, add: Callable[[Any], Any], rows: list[Any]) -> Callable[[int], Any]:
        return lambda number: add(rows[number % len(rows)])

    def sampling(self, buffer: Any) -> Callable[[int], Any]:
        return lambda _: dict(buffer.sample(BATCH).items())

    def streaming(self, batches: Callable[[], Iterator[Any]]) -> Callable[[int], Any]:
        def stream(_: int) -> Any:
            for batch in itertools.islice(batches(), STREAM):
                leaves = dict(batch.items())
            return leaves

        return stream

    def updating(self, buffer: Any) -> Callable[[int], Any]:
        def update(_: int) -> Any:
            batch = buffer.sample(BATCH)
            if isinstance(batch, tensord.TensorDict):
                buffer.update_priorities(batch.ids, self.priorities)
                return dict(batch.items(), weights=batch.weights)
            buffer.update_tensordict_priority(
                batch.select("index").set("td_error", self.priorities)
            )
            return dict(batch.items())

        return update

    def on_one_node(self) -> Iterator[Row]:
        plain = tensord.launch(arrays="torch")
        row = partial(Row, peer="plain tensord", target=0.9, check=self.check)
        for sampler, use in {"prioritized": self.updating, "uniform": self.sampling}.items():
            ours = self.ours(self.here, sampler=sampler)
            theirs = plain.replay_buffer(None, ROWS, sampler=sampler)
            theirs.extend(self.steps)
            name = "sample(256)" if sampler == "uniform" else "prioritized sample + update"
            yield row(f"one node: {name}", ours=use(ours), theirs=use(theirs))
        calls = {
            "ours": self.adding(ours.add, self.some),
            "theirs": self.adding(theirs.add, self.some),
        }
        yield row("one node: add", **calls, check=lambda *_: self.check(ours.sample(BATCH)))

        passed = ray.get(ray.put(self.store.tensordict(self.steps, [ROWS])))
        own = plain.tensordict(self.steps, [ROWS])
        picks = np.random.default_rng(0).integers(ROWS, size=(4096, BATCH))
        ours, theirs = (lambda n, td=td: dict(td[picks[n % 4096]].items()) for td in (passed, own))
        yield row("one node: gather 256 from a passed handle", ours=ours, theirs=theirs)
        plain.close()

    def locally(self, transport: str) -> Iterator[Row]:
        row = partial(Row, peer=f"TorchRL, {transport}", target=10, check=self.check)
        ours, theirs = self.ours(self.here, self.there), self.theirs(self.here, transport)
        yield row("local sample(256)", ours=self.sampling(ours.local), theirs=self.sampling(theirs))
        their_rows = [TensorDict(step, []) for step in self.some]
        yield row(
            "local add",
            ours=self.adding(ours.add, self.some),
            theirs=self.adding(theirs.add, their_rows),
            check=lambda *_: self.check(ours.sample(BATCH), theirs.sample(BATCH)),
        )
        theirs.close()
        ours.delete()

    def across(self, transport: str) -> Iterator[Row]:
        """The peer has one actor, so all its rows are on the other node."""
        row = partial(Row, peer=f"TorchRL, {transport}", target=2, check=self.check)
        theirs = self.theirs(self.there, transport)
        layouts = {"both nodes": (self.here, self.there), "the other node": (self.there,)}
        for layout, places in layouts.items():
            ours = self.ours(*places)
            yield row(
                f"sample(256) from {layout}", ours=self.sampling(ours), theirs=self.sampling(theirs)
            )
            yield row(
                f"batches(256) from {layout}",
                ours=self.streaming(partial(ours.batches, BATCH)),
                theirs=self.streaming(
                    lambda theirs=theirs: (theirs.sample(BATCH) for _ in range(STREAM))
                ),
                batches=STREAM,
            )
            ours.delete()
        theirs.close()
        ours = self.ours(self.here, self.there, sampler="prioritized")
        theirs = self.theirs(self.there, transport, is_prioritized=True)
        name = "prioritized sample + update from both nodes"
        yield row(name, ours=self.updating(ours), theirs=self.updating(theirs))
        theirs.close()
        ours.delete()
