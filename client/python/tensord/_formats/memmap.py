"""tensordict's memmap folders."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

from tensord._errors import BadFile, BadValue, SystemFailure
from tensord._formats.contents import Foreign, Group, Parts, bits_dtype, named, refusal
from tensord._formats.outline import cannot_hold, items
from tensord._formats.tensors import entry_of
from tensord._libraries import need
from tensord._tensordict import TensorDict

FORMAT = "a memmap folder"
META, LEAF = "meta.json", ".memmap"
RESERVED = ("shape", "device", "_type")  # for which meta.json has its own use
PICKLES = ("other.pickle", "pickle.pkl")
OWN_FILES = (META, "json_types.json", *PICKLES)


def _meta(folder: str) -> dict[str, Any]:
    with open(os.path.join(folder, META), "rb") as file:
        return dict(json.load(file))


def _audit(folder: str, parts: Parts) -> Iterator[Parts]:
    """Raises where tensordict would skip what is missing, and yields the keys that it has lost."""
    names = {name: name for name in os.listdir(folder)}
    if META not in names:
        raise BadFile(f"{named(parts)} has no {META}")
    for name in names:
        path = os.path.join(folder, name)
        is_read = name in OWN_FILES or name.endswith(LEAF)
        if is_read and not (os.path.isfile(path) or os.path.isdir(path)):
            raise BadFile(f"{name!r} in {named(parts)} is not a regular file")
    if any(os.path.isfile(os.path.join(folder, name)) for name in PICKLES):
        advice = "save the folder again without it, or load a subfolder"
        raise refusal(parts, "pickled objects, which are never unpickled", advice)
    meta = _meta(folder)
    if "shape" not in meta or meta.get("_is_non_tensor"):  # a tensorclass or a lazy stack
        members = sorted(int(name) for name in names if name.isdecimal())
        if members != list(range(len(members))):
            raise BadFile(f"{named(parts)} lacks a member of its lazy stack")
        for name in names:
            if name.isdecimal() or name == "_tensordict":
                below = (*parts, name) if name.isdecimal() else parts
                yield from _audit(os.path.join(folder, name), below)
        return
    names |= {unquote(name): name for name in names}
    names |= {name[1:]: name for name in ("%", "%" + LEAF) if name in names}  # the empty key
    yield from ((*parts, key) for key in RESERVED if key in names or key + LEAF in names)
    for key, entry in meta.items():
        if not isinstance(entry, dict):
            continue
        if "type" not in entry and not {"dtype", "shape"} <= entry.keys():
            raise BadFile(f"the description of {named((*parts, key))} is damaged")
        if "type" in entry or math.prod(entry["shape"]):
            name = key if "type" in entry else key + LEAF
            if name not in names:
                raise BadFile(f"the data of {named((*parts, key))} is missing")
            if "type" in entry:
                yield from _audit(os.path.join(folder, names[name]), (*parts, key))


@contextmanager
def read(path: str) -> Iterator[Group]:
    tensordict = need("tensordict", "tensordict")
    lost = list(_audit(path, ()))
    whole = entry_of(tensordict.TensorDict.load_memmap(path, allow_pickle=False, mode="r"))
    if not isinstance(whole, Group):
        raise BadFile("it holds no tensors")
    for parts in lost:
        whole.add(parts, Foreign("data whose dtype and shape tensordict has not recorded"))
    yield whole


def check(td: TensorDict) -> None:
    need("tensordict", "tensordict")
    for parts, dtype, _ in items(td, FORMAT, stacks=True):
        if parts and parts[-1] in RESERVED:
            raise cannot_hold(FORMAT, parts, "an entry of that name")
        if parts and not dtype and (parts[-1] == META or parts[-1].endswith(LEAF)):
            raise cannot_hold(FORMAT, parts, "a nested TensorDict that is named like its files")


def check_replaceable(path: str) -> None:
    """Only an empty folder may go, or one with nothing in it but a memmap."""
    if not os.path.isdir(path):
        raise BadValue("it exists, and is not a folder")
    try:
        is_memmap = not os.listdir(path) or "_type" in _meta(path)
    except (FileNotFoundError, ValueError, TypeError):
        is_memmap = False
    if not is_memmap:
        raise BadValue("it is a folder, but no memmap, so it is not replaced")
    for folder, _, files in os.walk(path):
        for name in files:
            if META not in files or not (name.endswith(LEAF) or name in OWN_FILES):
                stray = os.path.relpath(os.path.join(folder, name), path)
                raise BadValue(f"{stray!r} is no part of the memmap there, so it is not replaced")


def write(td: TensorDict, path: str) -> None:
    # tensordict writes through mappings, so a full disk would kill the process with SIGBUS.
    needed = sum(
        math.prod(parent._describe(parts[-1]).shape) * bits_dtype(dtype).itemsize
        for parts, dtype, parent in items(td, FORMAT, stacks=True)
        if dtype
    )
    if needed > (free := shutil.disk_usage(path).free):
        raise SystemFailure(f"it needs {needed:,} bytes, and the disk has {free:,}")
    td.as_tensordict().memmap(path, robust_key=True)
