"""What holds for every format that can be saved: round trips, refusals and replacing."""

import os
import resource
import signal
import stat
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import tensordict
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tensord
from support import output_of

SAVED = ["npz", "safetensors", "pt", "memmap"]
PLAIN = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64"
SMALL = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
DTYPES = {
    "npz": [*PLAIN.split(), "complex128"],
    "safetensors": [*PLAIN.split(), *SMALL],
    "pt": [*PLAIN.split(), "complex128", *SMALL],
    "memmap": [*PLAIN.split(), "complex128", *SMALL],
}


def described(td):
    """Everything about a TensorDict, in a form that compares."""
    if isinstance(td, tensord.LazyStackedTensorDict):
        return td.stack_dim, [described(member) for member in td.tensordicts]
    if isinstance(td, tensord.TensorDict):
        return tuple(td.batch_size), {key: described(value) for key, value in td.items()}
    return td.dtype.name, td.shape, td.tobytes()


def sample(store):
    data = {"x": np.arange(12.0).reshape(4, 3), "né e": {"y": np.arange(4)}}
    return store.tensordict(data, [4])


def random_tree(store, draw, dtypes, batch_size, depth):
    batch_size += tuple(draw(st.lists(st.integers(0, 3), max_size=1)))
    td = store.tensordict({}, batch_size)
    names = st.sampled_from(["a", "b", "file", "type", "é è", "100%", "0", "%20", "日本", "x:y"])
    for key in draw(st.lists(names, max_size=3, unique=True)):
        if depth and draw(st.booleans()):
            td[key] = random_tree(store, draw, dtypes, batch_size, depth - 1)
            continue
        shape = batch_size + tuple(draw(st.lists(st.integers(0, 3), max_size=2)))
        values = np.random.default_rng(draw(st.integers(0, 99))).integers(0, 9, shape)
        td[key] = np.asarray(values).astype(draw(st.sampled_from(dtypes)))
    return td


@pytest.mark.parametrize("format", SAVED)
def test_round_trip(store, tmp_path, format):
    @settings(max_examples=30, phases=[Phase.generate])
    @given(st.data())
    def check(data):
        td = random_tree(store, data.draw, DTYPES[format], (), 2)
        if td.batch_size and data.draw(st.booleans()):
            td = td[::2]
        store.save(td, tmp_path / "f", format)
        assert described(store.load(None, tmp_path / "f", format, progress=False)) == described(td)

    check()


@pytest.mark.parametrize("format", SAVED)
def test_every_dtype(store, tmp_path, format):
    data = {np.dtype(dtype).name: np.arange(3).astype(dtype) for dtype in DTYPES[format]}
    td = store.tensordict(data | {"scalar": np.float32(2), "empty": np.zeros((0, 2))})
    store.save(td, tmp_path / "f", format)
    assert described(store.load(None, tmp_path / "f", format)) == described(td)


def test_the_libraries_read_what_is_saved(store, tmp_path):
    store["d"] = td = sample(store)
    readonly = store.get("d", readonly=True)
    for name in ("à b.NPZ", "à b.SafeTensors", "à b.PT"):
        store.save(readonly, tmp_path / name)
    store.save(readonly, tmp_path / "à b", "memmap")
    store.save(readonly.select("x")[::2], tmp_path / "à b.NPY")
    x, y = td["x"].tolist(), td["né e", "y"].tolist()

    assert np.load(tmp_path / "à b.NPY").tolist() == x[::2]
    with np.load(tmp_path / "à b.NPZ") as npz:
        assert {key: npz[key].tolist() for key in npz} == {"x": x, "né e/y": y}
    flat = safetensors.torch.load_file(tmp_path / "à b.SafeTensors")
    assert {key: value.tolist() for key, value in flat.items()} == {"x": x, "né e.y": y}
    nested = torch.load(tmp_path / "à b.PT", weights_only=True)
    assert (nested["x"].tolist(), nested["né e"]["y"].tolist()) == (x, y)
    real = tensordict.TensorDict.load_memmap(tmp_path / "à b")
    assert (real.batch_size, real["x"].tolist(), real["né e", "y"].tolist()) == ((4,), x, y)
    for name in ("à b.NPZ", "à b.SafeTensors", "à b.PT", "à b"):
        assert described(store.load(None, tmp_path / name)) == described(td)


@pytest.mark.parametrize("format", ["safetensors", "pt"])
def test_a_state_dict_keeps_its_dots(torch_store, tmp_path, format):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3)).to(torch.bfloat16)
    torch_store.save(torch_store.tensordict(model.state_dict()), tmp_path / "f", format)
    loaded = torch_store.load(None, tmp_path / "f", format)
    torch.testing.assert_close(loaded.to_dict(), dict(model.state_dict()))


@pytest.mark.parametrize("format", SAVED)
def test_options(store, tmp_path, format, capsys):
    path = tmp_path / "f"
    store.save(sample(store), path, format)
    td = store.load("d", path, format, keys=["x"], batch_size=[4, 3], device="cpu")
    assert (list(td.keys()), td.batch_size) == (["x"], (4, 3))
    assert "96/96 bytes" in capsys.readouterr().err
    td["z"] = np.ones((4, 3))
    assert "z" in store["d"]

    td = store.load(None, path, format, keys=[("né e", "y")], batch_size=[], progress=False)
    assert (list(td.keys(True, True)), td.batch_size) == ([("né e", "y")], ())
    assert capsys.readouterr().err == ""
    with pytest.raises(KeyError, match="no key 'nope'"):
        store.load("d", path, format, keys="nope")
    with pytest.raises(RuntimeError, match=r"cannot load .*\[5\]"):
        store.load("d", path, format, batch_size=5)
    assert "z" in store["d"]


def test_choosing_the_format(store, tmp_path):
    td = sample(store)
    store.save(td, tmp_path / "a.TENSORD")
    assert described(store.load(None, tmp_path / "a.TENSORD")) == described(td)
    store.save(td, tmp_path / "a.npy", ".NPZ")
    assert zipfile.is_zipfile(tmp_path / "a.npy")
    with pytest.raises(ValueError, match=r"a\.csv.*\.npz.*format="):
        store.save(td, tmp_path / "a.csv")
    with pytest.raises(ValueError, match="no format 'csv'"):
        store.load("d", tmp_path / "a.npy", "csv")
    with pytest.raises(ValueError, match="only be loaded"):
        store.save(td, tmp_path / "a.h5")
    for format in [*SAVED, "tensord", "npy", "hdf5", "parquet", "arrow", "arrows", None]:
        with pytest.raises(FileNotFoundError, match=r"absent.*No such file") as caught:
            store.load("d", tmp_path / "absent", format)
        assert isinstance(caught.value, tensord.Error)


ONE = np.zeros(1)


@pytest.mark.parametrize(
    ("format", "data", "key"),
    [
        ("npy", {"a": ONE, "b": ONE}, "'b'"),
        ("npy", {"a": {"b": ONE}}, "'a'"),
        ("npy", {"a": ONE.astype(ml_dtypes.bfloat16)}, "'a'"),
        ("npz", {"a": ONE.astype(ml_dtypes.float8_e5m2)}, "'a'"),
        ("npz", {"../a": ONE}, "'../a'"),
        ("npz", {"..": {"a": ONE}}, "'..'"),
        ("npz", {"": {"a": ONE}}, "''"),
        ("safetensors", {"a": ONE.astype(complex)}, "'a'"),
        ("safetensors", {"a": {"b.c": ONE}}, "('a', 'b.c')"),
        ("safetensors", {"__metadata__": ONE}, "'__metadata__'"),
        ("memmap", {"a": {"shape": ONE}}, "('a', 'shape')"),
        ("memmap", {"meta.json": {"a": ONE}}, "'meta.json'"),
        *[(format, {"u": tensord.UnbatchedTensor(ONE)}, "'u'") for format in [*SAVED, "npy"]],
    ],
)
def test_what_a_format_cannot_hold(store, tmp_path, format, data, key):
    with pytest.raises(ValueError, match=r"cannot hold.*\.tensord") as refusal:
        store.save(store.tensordict(data), tmp_path / "f", format)
    assert f"key {key}:" in str(refusal.value)
    assert os.listdir(tmp_path) == []


def test_lazy_stacks_and_queues(store, tmp_path):
    members = [store.tensordict({"a": np.arange(n), "b": ONE}) for n in (2, 3)]
    lazy = tensord.lazy_stack(members)
    nested = store.tensordict({"lazy": lazy}, [2])
    for td in (nested, lazy):
        store.save(td, tmp_path / "m", "memmap")
        assert described(store.load(None, tmp_path / "m")) == described(td)
    assert described(store.load(None, tmp_path / "m", keys="a")) == described(lazy.select("a"))
    for format in ("npz", "safetensors", "pt"):
        with pytest.raises(ValueError, match=r"key 'lazy'.*lazy stack"):
            store.save(nested, tmp_path / "f", format)
        with pytest.raises(TypeError, match=r"Queue.*\.tensord"):
            store.save(store.queue(None), tmp_path / "f", format)


def test_keys_stay_inside_a_folder(store, tmp_path):
    td = store.tensordict({"../up": ONE, "..": {"/root": ONE, "": ONE}, "": {".": ONE}})
    store.save(td, tmp_path / "m", "memmap")
    assert os.listdir(tmp_path) == ["m"]
    assert described(store.load(None, tmp_path / "m")) == described(td)


@pytest.mark.parametrize("format", [*SAVED, "npy"])
def test_a_failed_save_leaves_the_old_file(store, tmp_path, format):
    path = tmp_path / "f"
    store.save(store.tensordict({"data": ONE}), path, format)
    big = store.tensordict({"data": np.ones(1 << 17)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot save to"):
            store.save(big, path, format)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == ["f"]
    assert store.load(None, path, format)["data"].tolist() == [0]


@pytest.mark.parametrize("format", SAVED)
def test_replacing_follows_a_link_and_keeps_the_mode(store, tmp_path, format):
    store.save(store.tensordict({"old": ONE}), tmp_path / "f", format)
    (tmp_path / "f").chmod(0o750)
    (tmp_path / "link").symlink_to("f")
    store.save(sample(store), tmp_path / "link", format)
    assert sorted(os.listdir(tmp_path)) == ["f", "link"]
    assert stat.S_IMODE((tmp_path / "f").stat().st_mode) == 0o750
    assert described(store.load(None, tmp_path / "f", format)) == described(sample(store))


def test_only_a_memmap_folder_is_replaced(store, tmp_path):
    td = sample(store)
    (tmp_path / "meta.json").write_text('{"title": "my thesis"}')
    with pytest.raises(ValueError, match="no memmap"):
        store.save(td, tmp_path)
    with pytest.raises(ValueError, match="not a regular file"):
        store.save(td, tmp_path, "npz")
    with pytest.raises(ValueError, match="not a folder"):
        store.save(td, tmp_path / "meta.json", "memmap")
    store.save(td, tmp_path / "m", "memmap")
    (tmp_path / "m" / "notes.txt").write_text("keep")
    with pytest.raises(ValueError, match=r"notes\.txt"):
        store.save(td, tmp_path / "m")
    assert (tmp_path / "m" / "notes.txt").read_text() == "keep"


@pytest.mark.parametrize(
    ("format", "module", "extra"),
    [
        ("safetensors", "safetensors", "safetensors"),
        ("pt", "torch", "torch"),
        ("memmap", "tensordict", "tensordict"),
        ("hdf5", "h5py", "hdf5"),
        ("parquet", "pyarrow", "arrow"),
    ],
)
def test_a_missing_library(store, tmp_path, monkeypatch, format, module, extra):
    (Path.mkdir if format == "memmap" else Path.touch)(tmp_path / "f")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"pip install 'tensord\[{extra}\]'"):
        store.load("d", tmp_path / "f", format)


def test_importing_tensord_imports_no_library():
    libraries = {"torch", "tensordict", "safetensors", "h5py", "pyarrow"}
    assert output_of(f"print({libraries} & set(sys.modules))") == "set()"
