"""The rest of the TensorDict model beside tensordict, on unnamed handles with torch leaves."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import tensordict
import torch

import tensord
from harness import Row
from workloads import Workload, as_tensordict, assert_same, random_arrays

# Few leaves and many, small rows and large. The batch size is [ROWS / 16, 16].
ROWS = {"control": 256, "wide": 256, "images": 256}
DATASETS = list(ROWS)
MANY_BYTES = 1 << 20


def _leaves(result: Any) -> Any:
    if isinstance(result, tuple):
        return [_leaves(part) for part in result]
    return list(result.values(True, True))


def _rename_twice(s: Any) -> Any:
    return s.td.rename_key_(s.last, "other").rename_key_("other", s.last)


def _set_and_delete(s: Any) -> Any:
    s.td["extra"] = s.leaf
    del s.td["extra"]


# Each takes one side's inputs. What it returns is compared, after the TensorDict itself.
KEYS: dict[str, Callable[[Any], Any]] = {
    "td[key]": lambda s: s.td[s.key],
    "td[nested key]": lambda s: s.nested["a", "b", s.key],
    "get": lambda s: s.td.get(s.key),
    "in": lambda s: s.key in s.td,
    "batch_size": lambda s: s.td.batch_size,
    "set": lambda s: s.td.set(s.key, s.leaf) is None,
    "set and del": _set_and_delete,
    "setdefault": lambda s: s.td.setdefault(s.key, s.leaf),
    "rename_key_ twice": lambda s: _rename_twice(s) is None,
    "update": lambda s: s.td.update(s.twin) is None,
    "keys": lambda s: list(s.td.keys()),
    "nested keys": lambda s: len(list(s.nested.keys(True, True))),
    "values": lambda s: list(s.td.values()),
    "items": lambda s: list(s.td.items()),
    "select": lambda s: _leaves(s.td.select(s.key)),
    "exclude": lambda s: _leaves(s.td.exclude(s.key)),
    "flatten_keys": lambda s: _leaves(s.nested.flatten_keys()),
    "unflatten_keys": lambda s: _leaves(s.flat.unflatten_keys()),
    "auto_batch_size_": lambda s: s.td.auto_batch_size_(2).batch_size,
    "repr": lambda s: bool(repr(s.td)),
}
VIEWS: dict[str, Callable[[Any], Any]] = {
    "td[3]": lambda s: _leaves(s.td[3]),
    "iterate": lambda s: [_leaves(row) for row in s.td],
    "reshape": lambda s: _leaves(s.td.reshape(4, -1)),
    "view": lambda s: _leaves(s.td.view(-1)),
    "flatten": lambda s: _leaves(s.td.flatten()),
    "unflatten": lambda s: _leaves(s.td.unflatten(1, (4, 4))),
    "unsqueeze, squeeze": lambda s: _leaves(s.td.unsqueeze(0).squeeze(0)),
    "permute": lambda s: _leaves(s.td.permute(1, 0)),
    "transpose": lambda s: _leaves(s.td.transpose(0, 1)),
    "expand": lambda s: _leaves(s.td.expand(2, 16, 16)),
    "unbind": lambda s: _leaves(s.td.unbind(1)),
    "tensor_split": lambda s: _leaves(s.td.tensor_split(5)),
    "lazy_stack": lambda s: s.library.lazy_stack([s.td, s.twin]).batch_size,
    "slice a lazy stack": lambda s: _leaves(s.lazy[:, 2:5][1]),
    "slice with unbatched": lambda s: _leaves(s.unbatched[2:5])[0],
}
COPIES: dict[str, Callable[[Any], Any]] = {
    "clone": lambda s: _leaves(s.td.clone()),
    "cat": lambda s: _leaves(torch.cat([s.td, s.twin])),
    "reshape that copies": lambda s: _leaves(s.turned.reshape(-1)),
    "contiguous": lambda s: _leaves(s.turned.contiguous()),
    "gather(dim, index)": lambda s: _leaves(s.td.gather(1, s.positions)),
    "masked_select": lambda s: _leaves(s.td.masked_select(s.mask)),
    "dense_stack_tds": lambda s: _leaves(s.library.dense_stack_tds([s.td, s.twin], 0)),
    "leaves of a lazy stack": lambda s: _leaves(s.lazy),
    "td[slice] = other": lambda s: s.td.__setitem__(slice(None), s.other),
    "td[rows] = other": lambda s: s.td.__setitem__(s.order, s.other),
    "set_": lambda s: s.td.set_(s.key, s.outside) is None,
    "update_": lambda s: s.td.update_(s.other) is None,
    "masked_fill_": lambda s: s.td.masked_fill_(s.mask, 1) is None,
    "fill_": lambda s: s.td.fill_(s.key, 1) is None,
    "zero_": lambda s: s.td.zero_() is None,
}


def _inputs(library: Any, make: Callable[[Any], Any], sources: list[Any]) -> Any:
    td, other = (make(source.clone()) for source in sources)
    keys = list(td.keys())
    generator = torch.Generator().manual_seed(0)
    nested = make(tensordict.TensorDict({"a": {"b": sources[0]}}, [16, 16]))
    return SimpleNamespace(
        library=library,
        td=td,
        twin=td.clone(False),
        other=other,
        key=keys[0],
        last=keys[-1],
        leaf=td[keys[0]],
        outside=sources[1][keys[0]],
        nested=nested,
        flat=nested.flatten_keys(),
        turned=td.permute(1, 0),
        lazy=library.lazy_stack([td.clone(False), other]),
        unbatched=td.clone(False).set("scale", library.UnbatchedTensor(torch.ones(3))),
        order=torch.randperm(16, generator=generator),
        positions=torch.randint(16, (16, 16), generator=generator),
        mask=torch.rand(16, 16, generator=generator) < 0.5,
    )


def rows(data: Workload) -> Iterator[Row]:
    arrays = [random_arrays(data.name, ROWS[data.name]) for _ in range(2)]
    sources = [as_tensordict(each).reshape(16, 16) for each in arrays]
    ours = _inputs(tensord, data.stores["torch"].tensordict, sources)
    theirs = _inputs(tensordict, lambda source: source, sources)
    is_large = sum(array.nbytes for array in arrays[0].values()) >= MANY_BYTES

    def check(our_result: Any, their_result: Any) -> None:
        assert_same([our_result, _leaves(ours.td)], [their_result, _leaves(theirs.td)])

    # Keys and views cost the same whatever the size of a row.
    for name, operation in (COPIES if is_large else KEYS | VIEWS | COPIES).items():
        calls = [lambda n, run=operation, side=side: run(side) for side in (ours, theirs)]
        yield Row(f"{name}, {data.name}", "tensordict", 2 if is_large else 1, *calls, check)
