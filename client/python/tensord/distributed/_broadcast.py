"""One copy of a TensorDict on each node."""

from typing import Any

import torch
import torch.distributed as dist

from tensord._errors import BadValue
from tensord._moving import allocate, leaf_bytes, outline_of
from tensord._store import BatchSize, Store
from tensord._tensordict import TensorDict
from tensord.distributed._nodes import TIMEOUT, Nodes

PIECE_BYTES = 4 << 20


def _relay(nodes: Nodes, chain: list[int], td: TensorDict) -> None:
    """Each piece is passed on as it comes, so every link carries the data once, all at one time."""
    place = chain.index(nodes.rank)
    with nodes.talking():
        for leaf in filter(len, leaf_bytes(td)):
            for piece in torch.from_numpy(leaf).split(PIECE_BYTES):
                if place:
                    dist.recv(piece, group=nodes.group, group_src=chain[place - 1])
                if place + 1 < len(chain):
                    dist.send(piece, group=nodes.group, group_dst=chain[place + 1])


def broadcast(
    store: Store,
    name: str,
    data: Any = None,
    batch_size: BatchSize | None = None,
    src: int = 0,
    *,
    group: Any = None,
    timeout: float = TIMEOUT,
) -> TensorDict:
    """Puts rank `src`'s `data` under `name` on every node. Every rank calls this."""
    nodes = Nodes(store, group, timeout, f"broadcasting {name!r} from rank {src}")
    if not any(src in ranks for ranks in nodes.ranks):
        raise BadValue(f"src={src} is no rank of the group")
    chain = [src, *(ranks[0] for ranks in nodes.ranks if src not in ranks)]
    is_source = nodes.rank == src
    td = nodes.patiently(lambda: store.tensordict(data, batch_size, "cpu") if is_source else None)
    outline = nodes.gather(None if td is None else outline_of(td))[src]
    td = nodes.patiently(lambda: allocate(store, outline) if nodes.rank in chain[1:] else td)
    nodes.patiently(lambda: None if td is None else _relay(nodes, chain, td))
    nodes.together(lambda: None if td is None else store.__setitem__(name, td))
    named: TensorDict = nodes.together(lambda: store[name])
    return named
