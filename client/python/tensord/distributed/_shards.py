"""A dataset of which each node holds a part."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from tensord._checks import integer, optional_integer
from tensord._errors import BadKey, BadValue, Deserted, Mismatch
from tensord._keys import Key
from tensord._moving import check_schemas, schema_of
from tensord._store import Store
from tensord._tensordict import TensorDict
from tensord._transform import Transform
from tensord.distributed._aliases import addresses_of
from tensord.distributed._exchange import exchange, movable_rows
from tensord.distributed._loader import ShardedLoader
from tensord.distributed._nodes import TIMEOUT, Nodes
from tensord.distributed._placement import Placement


class Shards:
    """From `shard`. `local` is this node's part, and `lengths` has the rows of each node's."""

    def __init__(
        self, name: str, local: TensorDict, lengths: tuple[int, ...], nodes: Nodes
    ) -> None:
        self.name, self.local, self.lengths, self.node = name, local, lengths, nodes.node
        self._nodes = nodes
        self._current: Placement | None = Placement(lengths)
        self._is_named = True

    @property
    def _placement(self) -> Placement:
        if self._current is None:
            raise Deserted(f"an exchange of {self.name!r} broke off and lost rows: shard it anew")
        return self._current

    def __len__(self) -> int:
        """The rows on all nodes."""
        return sum(self.lengths)

    def loader(
        self,
        batch_size: int = 256,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        keys: Iterable[Key] | None = None,
        transform: Transform | None = None,
        num_workers: int = 0,
        device: Any = None,
        pin_memory: bool = False,
        *,
        timeout: float | None = None,
        multiprocessing_context: Any = None,
    ) -> ShardedLoader:
        """Like `store.loader`. Over all ranks of all nodes, each row comes once, in equal steps."""
        return ShardedLoader(
            self,
            integer("batch_size", batch_size, 1),
            integer("seed", seed),
            drop_last,
            transform,
            shuffle=shuffle,
            keys=keys,
            num_workers=num_workers,
            device=device,
            pin_memory=pin_memory,
            timeout=timeout,
            multiprocessing_context=multiprocessing_context,
        )

    def exchange(self, seed: int | None, *, chunk_bytes: int = 64 << 20) -> None:
        """Shuffles the rows across all nodes, in place. Every rank calls this, between epochs.

        Where each row lands depends on `seed` alone, and None puts all back as they were loaded.
        """
        nodes, old = self._nodes, self._placement
        nodes.doing = f"exchanging the rows of {self.name!r}"
        seed, chunk_bytes = given = nodes.together(
            lambda: (optional_integer("seed", seed), integer("chunk_bytes", chunk_bytes, 1))
        )
        asked = nodes.gather(given)
        if asked.count(asked[0]) < len(asked):
            raise BadValue(f"every rank must give the same seed and chunk_bytes, not {asked}")
        new = Placement(self.lengths, None if seed is None else seed % 2**64)
        if new == old:
            return
        rows = nodes.together(lambda: movable_rows(self.local))
        _compare(nodes, self.name, rows)  # since keys may have been set meanwhile
        nodes.together(self._give_up_name)
        self._current = None
        exchange(nodes, rows, old, new, chunk_bytes)
        self._current = new

    def _give_up_name(self) -> None:
        """A later run must not take what it finds, perhaps half moved, for what `load` gives.

        Of several that hold these rows, only the one that deletes their name may move them.
        """
        store = self.local.store
        if self._is_named and self._nodes.rank in self._nodes.leaders:
            with suppress(BadKey):
                named = store[self.name]
                if isinstance(named, TensorDict) and addresses_of(named) == addresses_of(
                    self.local
                ):
                    del store[self.name]
                    self._is_named = False
            if self._is_named:
                raise Mismatch(
                    f"{self.name!r} no longer names these rows, so another job may be moving them; "
                    "give each job that exchanges a name of its own, and do not delete it first"
                )

    def __repr__(self) -> str:
        return f"Shards({self.name!r}, lengths={self.lengths}, node={self.node})"


def _compare(nodes: Nodes, name: str, rows: TensorDict) -> tuple[int, ...]:
    """Returns each node's length, once their schemas agree."""
    found = nodes.gather((len(rows), schema_of(rows)))
    lengths, schemas = zip(*(found[leader] for leader in nodes.leaders), strict=True)
    places = {f"on node {node}": schema for node, schema in enumerate(schemas)}
    check_schemas(f"the shards of {name!r}", places)
    return lengths


def _as_rows(store: Store, data: Any) -> TensorDict:
    is_here = isinstance(data, TensorDict) and data.store._instance == store._instance
    rows: TensorDict = (data if is_here else store.tensordict(data)).contiguous()
    if not rows.batch_size and not rows.auto_batch_size_(1).batch_size:
        raise BadValue("a shard's leaves must share their first dimension, which is its rows")
    if not len(rows):
        raise BadValue("a shard must have at least one row")
    return rows


def shard(
    store: Store,
    name: str,
    load: Callable[[int, int], Any],
    tag: str | None = None,
    *,
    group: Any = None,
    timeout: float = TIMEOUT,
) -> Shards:
    """Every rank calls this. On each node one runs `load(node, nodes)`, as in `get_or_create`."""
    nodes = Nodes(store, group, timeout, f"loading {name!r}")
    node, count = nodes.node, len(nodes.ranks)
    label = f"shard {node} of {count}" + ("" if tag is None else f": {tag}")
    local = nodes.patiently(
        lambda: store.get_or_create(name, lambda: _as_rows(store, load(node, count)), label)
    )
    return Shards(name, local, _compare(nodes, name, local), nodes)
