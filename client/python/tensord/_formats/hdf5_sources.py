"""HDF5 datasets whose data lies elsewhere. The library reads what is missing there as zeros."""

import os
from typing import Any


def _external_gap(dataset: Any) -> str | None:
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
    left = dataset.size * dataset.id.get_type().get_size()
    for name, offset, size in dataset.external:
        path, needed = os.path.join(prefix, name), min(size, left)
        if needed and not (os.path.isfile(path) and os.path.getsize(path) >= offset + needed):
            return f"{path!r} is missing or cut short"
        left -= needed
    return None


def _source_path(dataset: Any, name: str) -> str | None:
    """Looks where the library does, in its order."""
    own = dataset.file.filename
    if name == ".":
        return str(own)
    prefix = os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix())
    folders = [*filter(None, [*os.getenv("HDF5_VDS_PREFIX", "").split(":"), prefix])]
    folders += [os.path.dirname(own), "", os.path.dirname(os.path.realpath(own))]
    paths = [name] if os.path.isabs(name) else []
    paths += [os.path.join(at, os.path.basename(name) if paths else name) for at in folders]
    path = next(filter(os.path.exists, paths), None)
    return path if path and os.path.isfile(path) else None


def _covers(h5py: Any, source: Any, mapping: Any) -> bool:
    if mapping.src_space.get_select_type() == h5py.h5s.SEL_ALL:
        return bool(source.size >= mapping.vspace.get_select_npoints())
    _, last = mapping.src_space.get_select_bounds()
    return all(at < size for at, size in zip(last, source.shape, strict=True))


def gap(h5py: Any, dataset: Any, above: tuple[Any, ...] = ()) -> str | None:
    """What is wrong with the dataset's sources, if anything is."""
    if dataset.external:
        return _external_gap(dataset)
    if not dataset.is_virtual or not dataset.size:
        return None
    if dataset in above:
        return f"{dataset.name!r} is its own source"
    for mapping in dataset.virtual_sources():
        file_name, name = (s.replace("%%", "%") for s in (mapping.file_name, mapping.dset_name))
        if not (path := _source_path(dataset, file_name)):
            return f"{file_name!r} is missing"
        try:
            with h5py.File(path, "r") as file:
                source = file.get(name)
                if not isinstance(source, h5py.Dataset) or not _covers(h5py, source, mapping):
                    return f"{name!r} in {path!r} is missing or too small"
                if found := gap(h5py, source, (*above, dataset)):
                    return found
        except (OSError, RuntimeError, ValueError) as error:
            return f"{path!r} cannot be checked: {error}"
    return None
