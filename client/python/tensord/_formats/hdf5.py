"""HDF5: groups are nested TensorDicts, and datasets are leaves."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tensord._formats.contents import Entry, Foreign, Group, NDArray, numpy_array_of
from tensord._formats.hdf5_sources import gap
from tensord._formats.pieces import PIECE_BYTES
from tensord._libraries import need


def _fill(group: Any, name: str, target: NDArray) -> Iterator[int]:
    dataset = group[name]  # only now, since each open dataset keeps a cache of chunks
    if not target.ndim:
        dataset.read_direct(target)
        yield target.nbytes
        return
    chunk = dataset.chunks[0] if dataset.chunks else 1  # none should be decompressed twice
    step = chunk * max(1, PIECE_BYTES // (chunk * target[:1].nbytes))
    for at in range(0, len(target), step):
        rows = target[at : at + step]
        dataset.read_direct(rows, slice(at, at + len(rows)))
        yield rows.nbytes


def _dataset(h5py: Any, group: Any, name: str, dataset: Any) -> Entry:
    if h5py.check_string_dtype(dataset.dtype):
        return Foreign("strings")
    if dataset.dtype.hasobject:
        return Foreign("ragged lists or references")
    if dataset.shape is None:
        return Foreign("a dataset without a shape")
    if found := gap(h5py, dataset):
        return Foreign(f"virtual or external data that is not all there ({found})")
    return numpy_array_of(dataset.dtype, dataset.shape, partial(_fill, group, name))


def _group(h5py: Any, group: Any, above: tuple[Any, ...], attributes: set[str]) -> Entry:
    if group in above:
        return Foreign("a link to a group that it is in")
    attributes.update(group.attrs)
    result = Group()
    for name in group:
        is_hard = isinstance(group.get(name, getlink=True), h5py.HardLink)
        member = group[name] if is_hard else group.get(name)
        if isinstance(member, h5py.Group):
            result.add((name,), _group(h5py, member, (*above, group), attributes))
        elif isinstance(member, h5py.Dataset):
            attributes.update(member.attrs)
            result.add((name,), _dataset(h5py, group, name, member))
        else:
            result.add((name,), Foreign("a broken link or a named datatype"))
    return result


@contextmanager
def read(path: str) -> Iterator[Group]:
    h5py = need("h5py", "hdf5")
    with h5py.File(path, "r") as file:
        attributes: set[str] = set()
        whole = _group(h5py, file["/"], (), attributes)
        assert isinstance(whole, Group)
        yield whole
    if attributes:
        names = f"{sorted(attributes)!r:.300}"
        message = f"the HDF5 attributes in {path!r} are not loaded; h5py reads them: {names}"
        warnings.warn(message, stacklevel=6)  # where store.load was called
