"""torch's files, weights only. Each level is saved as an OrderedDict, like a state dict."""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensord._arrays import load_framework
from tensord._errors import BadFile
from tensord._formats.contents import LONE_KEY, Group
from tensord._formats.outline import items
from tensord._formats.tensors import BATCH_SIZE, entry_of
from tensord._libraries import need
from tensord._tensordict import TensorDict

ZIP_START = b"PK\x03\x04"


@contextmanager
def read(path: str) -> Iterator[Group]:
    torch = need("torch", "torch")
    with open(path, "rb") as file:
        if file.read(len(ZIP_START)) != ZIP_START:  # of which torch would blame mmap
            raise BadFile(
                "it is not the zip that torch.save writes; "
                "if it is in torch's legacy format, torch.load it and torch.save it again"
            )
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:  # whose text advises to unpickle after all
        found = re.search(r"GLOBAL (\S+)", str(error))
        what = f"it holds a {found[1]}" if found else "it is damaged, or holds other objects"
        raise BadFile(
            f"{what}, and only tensors, numbers and containers are unpickled; "
            "save a state dict or a dict of tensors"
        ) from error
    with zipfile.ZipFile(path) as archive:  # torch maps compressed bytes as if they were the data
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise BadFile("it was compressed after torch.save wrote it; torch.save it again")
    entry = entry_of(loaded)
    yield entry if isinstance(entry, Group) else Group({LONE_KEY: entry})


def check(td: TensorDict) -> None:
    need("torch", "torch")
    list(items(td, ".pt"))


def _plain(td: TensorDict) -> OrderedDict[str, Any]:
    plain: OrderedDict[str, Any] = OrderedDict()
    for key, value in td.items():
        if isinstance(value, TensorDict):
            plain[key] = _plain(value)
        else:  # an empty leaf may have the address of another, and torch would take it for a view
            plain[key] = value if value.numel() else value.clone()
    setattr(plain, BATCH_SIZE, tuple(td.batch_size))
    return plain


def write(td: TensorDict, path: str) -> None:
    # Of a strided view, torch would also write all that lies between the elements.
    dense = td.contiguous()._with_framework(load_framework("torch"))
    with open(path, "wb") as file:
        need("torch", "torch").save(_plain(dense), file)
