"""Files that each format's own library has written."""

import gc
import os
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import safetensors.torch
import tensordict
import torch

import tensord
from support import MIB
from tensord._formats import pieces


def write_arrow(table, path, new=pa.ipc.new_file):
    with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
        writer.write_table(table, max_chunksize=max(2, len(table) // 32))


TABLES = {
    "parquet": lambda table, path: pq.write_table(table, path, row_group_size=2),
    "arrow": write_arrow,
    "arrows": lambda table, path: write_arrow(table, path, pa.ipc.new_stream),
}


def write(format, path, x):
    """A file with the 2-d array `x` under the key "data"."""
    if format == "npy":
        np.save(path, x)
    elif format == "npz":
        np.savez(path, data=x)
    elif format == "safetensors":
        safetensors.numpy.save_file({"data": x}, path)
    elif format == "pt":
        torch.save({"data": torch.from_numpy(x)}, path)
    elif format == "memmap":
        tensordict.TensorDict(data=torch.from_numpy(x), batch_size=[len(x)]).memmap(path)
    elif format == "hdf5":
        with h5py.File(path, "w") as file:
            file["data"] = x
    else:
        table = pa.table({"data": pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])})
        (pq.write_table if format == "parquet" else TABLES[format])(table, path)


FORMATS = ["npy", "npz", "safetensors", "pt", "memmap", "hdf5", *TABLES]


def as_lists(td):
    return {key: value.tolist() for key, value in td.items(True, True)}


@pytest.mark.parametrize("format", FORMATS)
def test_a_cut_file(store, tmp_path, format):
    path = tmp_path / f"é f.{format}"
    x = np.arange(600.0).reshape(200, 3)
    write(format, path, x)
    assert store.load("d", path).batch_size == (200,)
    file = path / "data.memmap" if format == "memmap" else path
    whole = file.read_bytes()
    for length in (0, 5, 20, len(whole) // 2, len(whole) - 8, len(whole) - 1):
        file.write_bytes(whole[:length])
        with pytest.raises(tensord.BadFile, match=f"é f.{format}"):
            store.load("d", path)
    assert np.array_equal(store["d"]["data"], x)


def private_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])


@pytest.mark.plain_build
@pytest.mark.parametrize("format", FORMATS)
def test_loading_needs_no_second_copy(tmp_path, format, monkeypatch):
    """The budget fits the data once. The heap is watched at each piece, and by tracemalloc."""
    path = tmp_path / f"f.{format}"
    x = np.arange(16 * MIB, dtype=np.float32).reshape(-1, 1024)
    write(format, path, x)
    gc.collect()
    pa.default_memory_pool().release_unused()
    seen = []
    monkeypatch.setattr("tensord._progress.Progress.show", lambda *_: seen.append(private_bytes()))
    with tensord.launch(memory="72MiB") as store:
        before = private_bytes()
        tracemalloc.start()
        try:
            td = store.load("d", path)
            _, traced = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert np.array_equal(td["data"], x)
    assert len(seen) >= 16
    assert max(traced, max(seen) - before) < x.nbytes // 2


def test_numpy_layouts(store, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 40)
    x = np.arange(2 * 30 * 7).reshape(2, 30, 7)
    arrays = {
        "plain": x,
        "fortran": np.asfortranarray(x),
        "big": x.astype(">f4"),
        "both": np.asfortranarray(x.astype(">c16")),
        "scalar": np.array(3, ">i2"),
        "empty": np.zeros((0, 3), order="F"),
    }
    np.savez_compressed(tmp_path / "all.npz", **arrays)
    td = store.load(None, tmp_path / "all.npz")
    assert td.batch_size == ()
    for key, array in arrays.items():
        np.save(tmp_path / "one.npy", array)
        one = store.load(None, tmp_path / "one.npy")
        assert one.batch_size == array.shape[:1]
        for loaded in (td[key], one["data"]):
            np.testing.assert_array_equal(loaded, array.astype(array.dtype.name), strict=True)


def test_a_flipped_bit_in_an_npz(store, tmp_path):
    np.savez(tmp_path / "f.npz", a=np.zeros(9999), b=np.ones(2))
    damaged = bytearray((tmp_path / "f.npz").read_bytes())
    damaged[50000] ^= 1
    (tmp_path / "f.npz").write_bytes(damaged)
    with pytest.raises(tensord.BadFile, match=r"f\.npz.*CRC"):
        store.load("d", tmp_path / "f.npz")
    assert as_lists(store.load(None, tmp_path / "f.npz", keys="b")) == {"b": [1, 1]}


class Tripwire:
    """Makes a folder if it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_is_unpickled(store, tmp_path):
    wire = Tripwire(tmp_path / "tripped")
    np.savez(tmp_path / "f.npz", a=np.ones(1), objects=np.array([wire]), text=np.array(["a"]))
    with pytest.raises(TypeError, match=r"key 'objects'.*keys=\['a'\]"):
        store.load("d", tmp_path / "f.npz")
    torch.save({"a": wire}, tmp_path / "f.pt")
    with pytest.raises(tensord.BadFile, match=r"f\.pt.*only tensors"):
        store.load("d", tmp_path / "f.pt")
    tensordict.TensorDict(wire=tensordict.NonTensorData(wire)).memmap(tmp_path / "m")
    with pytest.raises(TypeError, match="key 'wire' holds pickled"):
        store.load("d", tmp_path / "m")
    assert not (tmp_path / "tripped").exists()
    assert store.keys() == []


def test_safetensors_around_a_foreign_dtype(torch_store, tmp_path):
    tensors = {
        "a": torch.arange(4.0).to(torch.float8_e4m3fn),
        "b": torch.zeros(4, dtype=torch.float8_e8m0fnu),
        "c": torch.zeros(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "d.e": torch.tensor([True, False, True, True]),
    }
    safetensors.torch.save_file(tensors, tmp_path / "f.safetensors", {"format": "pt"})
    with pytest.raises(TypeError, match=r"key '[bc]' holds the dtype F"):
        torch_store.load(None, tmp_path / "f.safetensors")
    td = torch_store.load(None, tmp_path / "f.safetensors", keys=["a", "d.e"])
    assert as_lists(td) == {"a": [0, 1, 2, 3], "d.e": [True, False, True, True]}


def test_a_checkpoint(torch_store, tmp_path):
    weight = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3).t())
    state = {"w": weight, "epoch": 3, "state": {0: (torch.ones(1), [0.5, 2.0])}, "run": "name"}
    torch.save(state, tmp_path / "f.pth")
    with pytest.raises(TypeError, match=r"key 'run' holds a str.*keys=\['w', 'epoch', 'state'\]"):
        torch_store.load(None, tmp_path / "f.pth")
    td = torch_store.load(None, tmp_path / "f.pth", keys=["w", "epoch", "state"])
    assert as_lists(td) == {
        "w": weight.tolist(),
        "epoch": 3,
        ("state", "0", "0"): [1],
        ("state", "0", "1"): [0.5, 2],
    }
    torch.save(torch.ones(2), tmp_path / "f.pt")
    assert as_lists(torch_store.load(None, tmp_path / "f.pt")) == {"data": [1, 1]}
    torch.save(tensordict.TensorDict(a=torch.ones(2, 1), batch_size=[2, 1]), tmp_path / "f.pt")
    assert torch_store.load(None, tmp_path / "f.pt").batch_size == (2, 1)


def test_a_pt_that_was_compressed_afterwards(store, tmp_path):
    torch.save({"a": torch.arange(100.0), "b": torch.rand(999)}, tmp_path / "f.pt")
    packed = zipfile.ZipFile(tmp_path / "packed.pt", "w", zipfile.ZIP_DEFLATED)
    with packed, zipfile.ZipFile(tmp_path / "f.pt") as plain:
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    with pytest.raises(tensord.BadFile, match=r"packed\.pt.*compressed"):
        store.load(None, tmp_path / "packed.pt")


class Point(tensordict.TensorClass):
    x: torch.Tensor
    label: str


def test_memmap_with_a_tensorclass(store, tmp_path):
    point = Point(x=torch.ones(2), label="text", batch_size=[2])
    tensordict.TensorDict(p=point, batch_size=[2]).memmap(tmp_path / "m")
    with pytest.raises(TypeError, match=r"key \('p', 'label'\).*keys=\[\('p', 'x'\)\]"):
        store.load(None, tmp_path / "m")
    assert as_lists(store.load(None, tmp_path / "m", keys=[("p", "x")])) == {("p", "x"): [1, 1]}


@pytest.mark.parametrize("lost", ["a%20b.memmap", "n", "n/meta.json", "lazy/1"])
def test_memmap_with_a_part_missing(store, tmp_path, lost):
    one = tensordict.TensorDict({"a b": torch.ones(2)})
    lazy = tensordict.lazy_stack([one.clone() for _ in range(3)])
    one.clone().update({"n": one.clone(), "lazy": lazy}).memmap(tmp_path / "m")
    (shutil.rmtree if (tmp_path / "m" / lost).is_dir() else os.remove)(tmp_path / "m" / lost)
    with pytest.raises(tensord.BadFile, match=r"key '(a b|n|lazy)'"):
        store.load(None, tmp_path / "m")


def test_memmap_with_a_damaged_description(store, tmp_path):
    tensordict.TensorDict(a=torch.ones(2)).memmap(tmp_path)
    meta = tmp_path / "meta.json"
    meta.write_text(meta.read_text().replace("dtype", "dtypo"))
    with pytest.raises(tensord.BadFile, match="key 'a'"):
        store.load(None, tmp_path)


@pytest.mark.filterwarnings("ignore:The entry 'shape'")
def test_memmap_with_a_key_that_tensordict_loses(store, tmp_path):
    tensordict.TensorDict({"shape": torch.ones(2), "a": torch.ones(2)}).memmap(tmp_path / "m")
    with pytest.raises(TypeError, match=r"key 'shape'.*keys=\['a'\]"):
        store.load(None, tmp_path / "m")


def test_hdf5_as_d4rl_has_it(store, tmp_path):
    observations = np.arange(3000, dtype=">f4").reshape(1000, 3)
    with h5py.File(tmp_path / "f.H5", "w") as file:
        file.create_dataset("observations", data=observations, compression="gzip")
        file["terminals"] = np.arange(1000) % 2 == 0
        file["infos/qpos"] = np.ones((1000, 0), np.float16)
        file["metadata/algorithm"] = "SAC"
        file["metadata/iteration"] = 7
    with pytest.raises(TypeError, match=r"\('metadata', 'algorithm'\) holds strings.*keys="):
        store.load("d", tmp_path / "f.H5")
    td = store.load("d", tmp_path / "f.H5", keys=["observations", "terminals", "infos"])
    assert (td.batch_size, td["infos"].batch_size) == ((1000,), (1000,))
    assert np.array_equal(td["observations"], observations)
    assert td["terminals"][:2].tolist() == [True, False]
    td = store.load("d", tmp_path / "f.H5", keys=[("metadata", "iteration")])
    assert as_lists(td) == {("metadata", "iteration"): 7}


def test_hdf5_as_minari_has_it(store, tmp_path):
    with h5py.File(tmp_path / "main_data.hdf5", "w") as file:
        for at, steps in enumerate((3, 5)):
            episode = file.create_group(f"episode_{at}")
            episode.attrs["seed"] = at
            episode["observations/position"] = np.ones((steps + 1, 2))
            episode["rewards"] = np.arange(steps)
            episode.create_group("infos")
    with pytest.warns(UserWarning, match=r"attributes.*\['seed'\]") as warned:
        td = store.load("d", tmp_path / "main_data.hdf5")
    assert warned[0].filename == __file__
    assert td.batch_size == td["episode_1"].batch_size == ()
    assert td["episode_1", "observations"].batch_size == (6,)
    assert td["episode_1", "rewards"].tolist() == [0, 1, 2, 3, 4]
    assert list(td["episode_0", "infos"].keys()) == []


def test_hdf5_links(store, tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file["g/a"] = [1]
        file["g/loop"] = file["g"]
        file["soft"] = h5py.SoftLink("/g/a")
        file["broken"] = h5py.SoftLink("/nowhere")
    with pytest.raises(TypeError, match=r"'broken'.*keys=\[\('g', 'a'\), 'soft'\]"):
        store.load(None, tmp_path / "f.h5")
    assert as_lists(store.load(None, tmp_path / "f.h5", keys="soft")) == {"soft": [1]}


@pytest.mark.parametrize("format", TABLES)
def test_columns(store, tmp_path, format):
    images = np.arange(30, dtype=np.uint8).reshape(5, 2, 3)
    table = pa.table(
        {
            "a.b": np.arange(5, dtype=np.float16),
            "a": [{"b": at, "c": {"d": at > 2}} for at in range(5)],
            "fixed": pa.array(images.tolist(), pa.list_(pa.list_(pa.int8(), 3), 2)),
            "even": images.tolist(),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(images),
            "points": [[{"x": 1.5}, {"x": float(at)}] for at in range(5)],
            "coded": pa.array([7, 7, 9, 7, 9]).dictionary_encode(),
        }
    )
    TABLES[format](table, tmp_path / f"f.{format}")
    td = store.load(None, tmp_path / f"f.{format}")
    assert td.batch_size == (5,)
    assert (td["a.b"].dtype, td["fixed"].dtype) == (np.float16, np.int8)
    assert as_lists(td) == {
        "a.b": [0, 1, 2, 3, 4],
        ("a", "b"): [0, 1, 2, 3, 4],
        ("a", "c", "d"): [False, False, False, True, True],
        **dict.fromkeys(["fixed", "even", "tensor"], images.tolist()),
        ("points", "x"): [[1.5, at] for at in range(5)],
        "coded": [7, 7, 9, 7, 9],
    }
    TABLES[format](table[:0], tmp_path / f"f.{format}")
    assert store.load(None, tmp_path / f"f.{format}")["fixed"].shape == (0, 2, 3)


@pytest.mark.parametrize("format", TABLES)
def test_columns_that_are_refused(store, tmp_path, format):
    columns = {
        "text": (["a", "b", "c"], "the type string"),
        "holes": ([1, 2, None], "nulls"),
        "inner": ([[1], [2], [None]], "nulls"),
        "ragged": ([[1], [2], [3, 4]], "ragged"),
        "late": ([[], [], [3]], "ragged"),
    }
    table = pa.table({"a": [1, 2, 3]} | {key: values for key, (values, _) in columns.items()})
    path = tmp_path / f"f.{format}"
    TABLES[format](table, path)
    for key, (_, what) in columns.items():
        with pytest.raises(TypeError, match=f"key '{key}' holds {what}.*keys="):
            store.load("d", path, keys=["a", key])
    assert store.keys() == []
    assert as_lists(store.load(None, path, keys="a")) == {"a": [1, 2, 3]}


@pytest.mark.parametrize("format", TABLES)
def test_the_advice_promises_nothing_about_unread_columns(store, tmp_path, format):
    TABLES[format](pa.table({"text": ["a", "b"], "holes": [1, None]}), tmp_path / "f")
    with pytest.raises(TypeError, match=r"try keys=\['holes'\].*not checked"):
        store.load(None, tmp_path / "f", format)


@pytest.mark.parametrize(("actual", "claimed"), [("arrows", "arrow"), ("arrow", "arrows")])
def test_the_other_arrow_format(store, tmp_path, actual, claimed):
    path = tmp_path / f"data-00000-of-00001.{claimed}"
    write(actual, path, np.ones((2, 1)))
    with pytest.raises(tensord.BadFile, match=f'format="{actual}"'):
        store.load(None, path)
    assert as_lists(store.load(None, path, actual)) == {"data": [[1], [1]]}


@pytest.mark.parametrize("format", [*FORMATS, "tensord"])
def test_what_is_no_file(store, tmp_path, format):
    os.mkfifo(tmp_path / "meta.json")
    for path in (tmp_path / "meta.json", tmp_path):
        with pytest.raises(tensord.BadFile, match=r"not a regular file|a folder"):
            store.load(None, path, format)


def test_a_parquet_dataset(store, tmp_path):
    pq.write_to_dataset(pa.table({"a": [1]}), tmp_path / "set")
    with pytest.raises(tensord.BadFile, match=r"is a folder.*one by one"):
        store.load(None, tmp_path / "set")


def test_a_pt_that_is_no_zip(store, tmp_path):
    torch.save(torch.ones(1), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    (tmp_path / "junk.pt").write_text("junk")
    for name in ("old.pt", "junk.pt"):
        with pytest.raises(tensord.BadFile, match=r"not the zip.*legacy"):
            store.load(None, tmp_path / name)


def test_integers_are_never_rounded(store, tmp_path):
    kept = {"a": [2**63 + 1, 1], "b": [-(2**63), 2**63 - 1], "c": 2**64 - 1}
    refused = {"d": [2**63 + 1, -1], "e": 2**64, "f": [-(2**63) - 1]}
    torch.save(kept | refused | {"mixed": [2**53 + 1, 0.5]}, tmp_path / "f.pt")
    td = store.load(None, tmp_path / "f.pt", keys=[*kept, "mixed"])
    assert as_lists(td) == kept | {("mixed", "0"): 2**53 + 1, ("mixed", "1"): 0.5}
    for key in refused:
        with pytest.raises(TypeError, match=f"key '{key}' holds integers"):
            store.load(None, tmp_path / "f.pt", keys=key)


@pytest.mark.parametrize("damage", ["gone", "emptied", "short"])
def test_hdf5_data_in_other_files(store, tmp_path, damage):
    source, raw, path = tmp_path / "source.h5", tmp_path / "raw", tmp_path / "f.h5"
    write("hdf5", source, np.arange(4))
    with h5py.File(path, "w") as file:
        for key, where, index in [
            ("whole", ("source.h5", "data"), ...),
            ("sliced", (str(source), "data"), slice(0, 4)),
            ("chained", (".", "whole"), ...),
        ]:
            layout = h5py.VirtualLayout((4,), "i8")
            layout[:] = h5py.VirtualSource(*where, shape=(4,))[index]
            file.create_virtual_dataset(key, layout)
        file.create_dataset("raw", data=np.arange(4), external=[(raw, 8, h5py.h5f.UNLIMITED)])
        file["link"] = h5py.ExternalLink("source.h5", "data")
    keys = ["whole", "sliced", "chained", "raw", "link"]
    assert as_lists(store.load(None, path)) == {key: [0, 1, 2, 3] for key in keys}
    source.unlink()
    raw.unlink()
    if damage != "gone":
        raw.write_bytes(bytes(39 if damage == "short" else 0))
        with h5py.File(source, "w") as file:
            file["data" if damage == "short" else "other"] = np.arange(3)
    for key in keys[:-1] if damage == "short" else keys:
        with pytest.raises(TypeError, match=f"key '{key}' holds .*(not all there|broken link)"):
            store.load(None, path, keys=key)
