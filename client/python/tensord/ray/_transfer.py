"""What keepers hold for handles that pass through Ray: the originals, and other nodes' copies.

Each sending of a handle has a token, an object of Ray's that travels with it. Ray counts the
references to that, so the data is kept exactly as long as it might still be received. A copy serves
later sendings too, for as long as it has the same bytes as its original.
"""

import hashlib
import itertools
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import ray

from tensord._moving import Bytes, Outline, allocate, leaf_bytes, leaves_of, outline_of
from tensord._once import once
from tensord._store import Store
from tensord._tensordict import TensorDict
from tensord.ray._cluster import answer, keeper_of, this_node

PIECE_BYTES = 16 << 20
PIECES_AHEAD = 2
REMEMBERED_SENDINGS = 4096


def _digest(leaves: list[Bytes]) -> bytes:
    digest = hashlib.sha256()
    for leaf in leaves:
        digest.update(leaf.data)
    return digest.digest()


def _spans(leaves: list[Bytes], start: int) -> Iterator[Bytes]:
    """What a piece covers of the leaves, laid end to end."""
    for leaf in leaves:
        if start < len(leaf) and start + PIECE_BYTES > 0:
            yield leaf[max(start, 0) : start + PIECE_BYTES]
        start -= len(leaf)


@dataclass
class _Export:
    td: TensorDict
    memory: str  # the same for all handles of the same elements under the same keys
    sendings: int = 0
    readers: set[str] = field(default_factory=set)
    leaves: list[Bytes] = field(default_factory=list)  # as of the latest outline


def _memory_of(td: TensorDict) -> str:
    leaves = [parent.leaf(parts[-1]) for parts, parent in leaves_of(td)]
    return repr((outline_of(td), [(leaf.data_ptr, leaf._strides) for leaf in leaves]))


class Exports:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._exports: dict[int, _Export] = {}
        self._serials: dict[str, int] = {}
        self._counter = itertools.count()
        self._lock = threading.Lock()

    def add(self, ticket: bytes) -> tuple[int, Any]:
        td = self._store._redeem(ticket)
        memory = _memory_of(td)
        with self._lock:
            serial = self._serials.setdefault(memory, next(self._counter))
            self._exports.setdefault(serial, _Export(td, memory)).sendings += 1
        token = ray.put(None)
        # Ray Data frees its blocks by this. Ray has no public way to hear of an object's end.
        core = ray._private.worker.global_worker.core_worker
        core.add_object_out_of_scope_callback(token, lambda _: self._release(serial))
        return serial, token

    def _release(self, serial: int) -> None:
        with self._lock:
            export = self._exports[serial]
            export.sendings -= 1
            if export.sendings:
                return
            del self._exports[serial], self._serials[export.memory]
        for reader in export.readers:
            keeper_of(reader).drop_copy.remote(this_node(), serial)

    def ticket(self, serial: int) -> bytes:
        return self._exports[serial].td._readonly_ticket()

    def outline(self, serial: int, reader: str, hashes: bool) -> tuple[Outline, bytes | None]:
        export = self._exports[serial]
        keeper_of(reader)  # found now, so that a release need not wait for Ray
        export.readers.add(reader)
        export.leaves = leaves = leaf_bytes(export.td)
        return outline_of(export.td), _digest(leaves) if hashes else None

    def piece(self, serial: int, start: int) -> Bytes:
        first, *rest = _spans(self._exports[serial].leaves, start)
        return np.concatenate([first, *rest]) if rest else first


@dataclass
class _Copy:
    td: TensorDict

    @once
    def digest(self) -> bytes:
        return _digest(leaf_bytes(self.td))


@dataclass
class _Slot:
    lock: threading.Lock = field(default_factory=threading.Lock)
    copy: _Copy | None = None
    served: deque[str] = field(default_factory=lambda: deque(maxlen=REMEMBERED_SENDINGS))


class Copies:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._slots: dict[tuple[str, int], _Slot] = {}

    def ticket(self, origin: str, serial: int, sending: str) -> bytes:
        slot = self._slots.setdefault((origin, serial), _Slot())
        with slot.lock:
            if not slot.copy or sending not in slot.served:
                asked = keeper_of(origin).outline.remote(serial, this_node(), bool(slot.copy))
                ours = slot.copy and slot.copy.digest
                outline, theirs = answer(origin, asked)
                if not slot.copy or ours != theirs:
                    slot.copy = None  # first, to make room
                    slot.copy = _Copy(self._fetch(origin, serial, outline))
                slot.served.append(sending)
            return slot.copy.td._readonly_ticket()

    def _fetch(self, origin: str, serial: int, outline: Outline) -> TensorDict:
        td = allocate(self._store, outline)
        leaves = leaf_bytes(td)
        starts = range(0, sum(map(len, leaves)), PIECE_BYTES)
        orders = (keeper_of(origin).piece.remote(serial, start) for start in starts)
        ordered = deque(itertools.islice(orders, PIECES_AHEAD))
        for start in starts:
            ordered.extend(itertools.islice(orders, 1))
            piece = answer(origin, ordered.popleft())
            for span in _spans(leaves, start):
                span[:], piece = piece[: len(span)], piece[len(span) :]
        return td

    def drop(self, origin: str, serial: int) -> None:
        self._slots.pop((origin, serial), None)
