"""Other libraries' formats, saved from a GPU and loaded to one."""

from pathlib import Path

import pytest
from gpu_support import GPU, contents, devices, put_table

LIBRARIES = {"npz": "numpy", "safetensors": "safetensors", "pt": "torch", "memmap": "tensordict"}


@pytest.mark.parametrize("format", LIBRARIES)
def test_from_and_to_a_gpu(store, folder, format):
    pytest.importorskip(LIBRARIES[format])
    td, path = put_table(store), Path(folder, "saved")
    td["nested", "id"] = td["id"]
    for view in (td, td[1::2]):
        store.save(view, path, format)
        assert contents(store.load(None, path, format)) == contents(view.cpu())
        loaded = store.load("loaded", path, format, device=GPU)
        assert devices(loaded) == devices(td)
        assert contents(loaded.cpu()) == contents(view.cpu())
