"""What one name holds."""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from tensord._ctl import wording
from tensord._ctl.figures import Figures
from tensord._ctl.text import counted, glyphs, label, size, table
from tensord._devices import device_name
from tensord._errors import BadValue
from tensord._formats.contents import bits_dtype
from tensord._replay import ReplayBuffer
from tensord._store import Store
from tensord._tensordict import TensorDict

MEMBERS_SHOWN = 4


def _leaf(td: TensorDict, key: str, skipped: int) -> Figures:
    shape, dtype, unbatched, _, device = td._describe(key)
    assert dtype
    return {
        "kind": "leaf",
        "dtype": dtype,
        "shape": list(shape[skipped:]),
        "bytes": math.prod(shape[skipped:]) * bits_dtype(dtype).itemsize,
        "device": device_name(device),
        "unbatched": unbatched,
    }


def _tree(td: TensorDict, skipped: int = 0) -> Figures:
    """Without the first `skipped` dimensions. It reads no data, so it knows every dtype."""
    members = getattr(td, "tensordicts", None)
    if members is not None:
        parts = [_tree(member) for member in members]
        node = {"kind": "lazy_stack", "stack_dim": td._describe(None).stack_dim, "members": parts}
    else:
        leaves = frozenset(td._keys(False, True))
        keys = {
            key: _leaf(td, key, skipped) if key in leaves else _tree(td[key], skipped)
            for key in td._keys()
        }
        node, parts = {"kind": "tensordict", "keys": keys}, list(keys.values())
    return node | {
        "batch_size": list(td.batch_size[skipped:]),
        "bytes": sum(p["bytes"] for p in parts),
    }


def _row_of(buffer: ReplayBuffer) -> Figures | None:
    try:
        return _tree(buffer.rows(count=0), 1)
    except BadValue:  # no row has fixed the keys yet
        return None


def examine(store: Store, entry: Figures, waiters: list[Figures]) -> Figures:
    found = entry | {"waiters": [each for each in waiters if each["name"] == entry["name"]]}
    if entry["kind"] == "queue":
        return found
    data = store[entry["name"]]
    if isinstance(data, ReplayBuffer):
        return found | {"settings": data.settings, "counts": data.stats(), "row": _row_of(data)}
    return found | {"tree": _tree(data)}


def _children(node: Figures) -> tuple[list[tuple[str, Figures]], int]:
    """Labelled, and how many are left out. A lazy stack's members that are alike show as one."""
    if node["kind"] != "lazy_stack":
        return [(label(key), child) for key, child in node.get("keys", {}).items()], 0
    runs: list[tuple[str, Figures]] = []
    first = 0
    for member, alike in groupby(node["members"]):
        if len(runs) == MEMBERS_SHOWN:
            break
        last = first + len(list(alike)) - 1
        runs.append((f"[{first}]" if first == last else f"[{first}..{last}] each", member))
        first = last + 1
    return runs, len(node["members"]) - first


def _tree_rows(node: Figures, device: str, indent: str = "") -> Iterator[list[str]]:
    fork, corner, trunk = glyphs("├─ ", "|- "), glyphs("└─ ", "`- "), glyphs("│  ", "|  ")
    children, left_out = _children(node)
    for at, (key, child) in enumerate(children):
        is_last = at == len(children) - 1 and not left_out
        notes = ["unbatched"] * child.get("unbatched", False)
        if child["kind"] == "lazy_stack":
            notes.append(f"lazy stack along dim {child['stack_dim']}")
        if device == "mixed" and child["kind"] == "leaf":
            notes.append(child["device"])
        shape = child["shape"] if child["kind"] == "leaf" else child["batch_size"]
        cells = child.get("dtype", ""), str(shape), size(child["bytes"]), ", ".join(notes)
        yield [indent + (corner if is_last else fork) + key, *cells]
        yield from _tree_rows(child, device, indent + ("   " if is_last else trunk))
    if left_out:
        yield [indent + corner + counted(left_out, "more member"), "", "", "", ""]


def _pairs(title: str, values: dict[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        return "none" if value is None else f"{value:,}" if type(value) is int else str(value)

    return ["", title, *table(([f"  {key}", shown(v)] for key, v in values.items()), "<<")]


def lines(found: Figures) -> list[str]:
    saved = "unsaved" if found["unsaved"] else "saved"
    text = [f"{label(found['name'])}: {wording.one_line(found)}, {saved}"]
    if "tree" in found:
        text += table(_tree_rows(found["tree"], found["device"]), "<<<><")
    elif found["kind"] == "queue":
        settings = {"maxsize": found["capacity"], "producers": found["producers"]}
        text += _pairs("Settings", settings | {"subscribers": found["subscribers"] or None})
        counts = {"put": found["added"], "taken": found["taken"]}
        text += _pairs("Counts", counts | {"finished producers": found["finished"]})
    else:
        if found["row"]:
            text += ["", f"Each row, {size(found['row']['bytes'])}"]
            text += table(_tree_rows(found["row"], found["device"]), "<<<><")
        counts = dict(found["counts"])
        limits = {key: counts.pop(key) for key in ("min_size", "samples_per_insert", "lead")}
        text += _pairs("Settings", found["settings"] | limits) + _pairs("Counts", counts)
    if found["waiters"]:
        waits = map(wording.wait_row, wording.longest_first(found["waiters"]))
        text += ["", "Waiting", *(f"  pid {line}" for line in table(waits, "<<><"))]
    return text
