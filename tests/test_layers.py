"""Includes follow the layers of docs/architecture.md."""

import re

import pytest

from support import ROOT

MAY_USE = {
    "tensor": [],
    "shm": ["tensor"],
    "proto": ["tensor", "shm"],
    "snapshot": ["tensor", "shm", "proto"],
    "daemon": ["tensor", "shm", "proto", "snapshot"],
    "client/c": ["tensor", "shm", "proto", "snapshot"],
    "client/python/ext": [],  # only <tensord.h>
}


@pytest.mark.parametrize("layer", MAY_USE)
def test_includes(layer):
    sources = [path.read_text() for path in (ROOT / layer).rglob("*.[ch]")]
    include = re.compile('#include ["<]((?:tensor|shm|proto|snapshot|daemon|client).*)/')
    used = set(include.findall("".join(sources)))
    assert sources
    assert {path for path in used if not path.startswith(layer)} <= set(MAY_USE[layer])
