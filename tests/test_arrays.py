"""What goes in, and how leaves come out."""

import array
import ctypes
import gc
import itertools

import jax
import ml_dtypes
import numpy as np
import pytest
import torch

import tensord
from support import output_of

DTYPES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float8_e4m3fn float8_e5m2 float16 "
    "bfloat16 float32 float64 complex64 complex128"
).split()


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_reaches_every_framework_without_a_copy(store, name):
    source = np.arange(6).reshape(3, 2).astype(getattr(ml_dtypes, name, name))
    ours = store.put("x", {"x": source}, [3])["x"]
    assert ours.dtype == source.dtype
    assert ours.ctypes.data % 256 == 0
    with tensord.connect(store.socket, "torch") as torch_store:
        tensor = torch_store["x"]["x"]
        assert tensor.dtype == getattr(torch, name)
        assert (
            torch_store.tensordict({"x": tensor.clone()}).leaf("x").numpy().tobytes()
            == source.tobytes()
        )
    with tensord.connect(store.socket, "jax") as jax_store, jax.enable_x64():
        td = jax_store["x"]
        assert isinstance(td["x"], jax.Array)
        assert td["x"].dtype == source.dtype
        assert td["x"].unsafe_buffer_pointer() == td.leaf("x").numpy().ctypes.data
        assert store.tensordict({"x": td["x"]})["x"].tobytes() == source.tobytes()
    ours[...] = source[::-1]
    assert tensor.view(torch.uint8).numpy().tobytes() == source[::-1].tobytes()


def test_jax_gets_copies_of_what_it_cannot_map_and_never_a_wrapped_integer(daemon):
    with tensord.connect(daemon.socket, "jax") as store:
        td = store.tensordict({"x": np.arange(6), "big": np.full(6, 2**40)}, [6])
        assert td[::2]["x"].tolist() == [0, 2, 4]
        with pytest.raises(tensord.Error, match="jax_enable_x64"):
            td["big"]


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


GRID = np.arange(12.0).reshape(3, 4)
RECORDS = np.array([(1, 2.5), (3, 4.5)], [("a", "u1"), ("b", "f8")])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (GRID[::-1, ::2], GRID[::-1, ::2]),
        (np.asfortranarray(GRID), GRID),
        (GRID.astype(">f8"), GRID),
        (np.broadcast_to(GRID[0], (2, 4)), [GRID[0]] * 2),
        (RECORDS["b"], [2.5, 4.5]),
        (OnlyDLPack(GRID), GRID),
        (array.array("h", [1, 2]), np.array([1, 2], np.int16)),
        (b"ab", np.array([97, 98], np.uint8)),
        (torch.tensor(GRID).T, GRID.T),
        (torch.tensor(GRID, requires_grad=True) * 1, GRID),
        (torch.nn.Parameter(torch.tensor(GRID)), GRID),
        (torch.tensor(GRID).to_sparse(), GRID),
        (torch.tensor(GRID * 1j).conj(), GRID * -1j),
        (torch.tensor(GRID * 1j).conj().imag, -GRID),
        (np.float32(2), np.float32(2)),
        (3, 3),
        (0.1, 0.1),
        (True, True),
        ([[1, 2]], [[1, 2]]),
    ],
)
def test_sources_keep_their_values(store, value, expected):
    np.testing.assert_array_equal(store.tensordict({"x": value})["x"], expected, strict=True)


def test_put_copies_its_source(store):
    source = np.zeros(3)
    td = store.put("x", {"x": source})
    again = store.put("y", td)
    source[:] = 1
    again["x"][:] = 2
    assert td["x"].tolist() == [0, 0, 0]


def capsule_name(capsule):
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )
    return get_name(capsule)


def test_a_leaf_offers_a_buffer_and_both_kinds_of_capsule(store):
    td = store.tensordict({"x": GRID}, [3])
    leaf = td[::2].leaf("x")
    assert capsule_name(leaf.__dlpack__()) == b"dltensor"
    assert capsule_name(leaf.__dlpack__(max_version=(1, 0))) == b"dltensor_versioned"
    views = [
        np.asarray(memoryview(leaf)),
        np.from_dlpack(leaf),
        torch.from_dlpack(leaf.__dlpack__()),
    ]
    td["x"][2, 1] = -1
    assert [view[1, 1] for view in views] == [-1, -1, -1]
    with pytest.raises(BufferError, match="not contiguous"):
        array.array("b").frombytes(leaf)
    assert bytes(td.leaf("x")) == td["x"].tobytes()


def test_read_only_handles_never_reach_the_store(store):
    td = store.put("x", {"x": np.zeros((4, 2000)), "n": {"y": np.zeros(4)}}, [4])
    reader = store.get("x", readonly=True)
    assert not reader["x"].flags.writeable
    assert not reader[1:]["n", "y"].flags.writeable
    assert memoryview(reader.leaf("x")).readonly
    for write in (
        lambda: reader.set("z", np.zeros(4)),
        lambda: reader["n"].del_("y"),
        lambda: reader.zero_(),
        lambda: reader[1:].fill_("x", 1),
    ):
        with pytest.raises(tensord.Error, match="read-only"):
            write()
    reader[[0, 1]]["x"][:] = 1  # a batch is private, and so writable

    with tensord.connect(store.socket, "torch") as torch_store:
        scribbled = torch_store.get("x", readonly=True)["x"].add_(1)
        torch.from_dlpack(reader.leaf("x")).add_(1)
        assert not td["x"].any()
        fresh = torch_store.get("x", readonly=True)["x"]
        td["x"][0, 0] = 5
        assert fresh[0, 0] == 5
        other = torch_store.tensordict({}, [4]).set("x", scribbled)
        assert other["x"].sum() == 8000


@pytest.mark.parametrize("readonly", [False, True])
def test_torch_may_write_in_place_to_any_batch(torch_store, readonly):
    data = torch_store.put("data", {"x": torch.zeros(8, 2000)}, [8])
    source = torch_store.get("data", readonly=readonly)
    buffer = torch_store.replay_buffer("replay", 8)
    buffer.extend(data)
    learner = torch_store.get("replay", readonly=readonly)
    queue = torch_store.queue(None)
    queue.put(source)
    batches = [
        source[torch.arange(8)],
        source[torch.ones(8, dtype=torch.bool)],
        tensord.stack([source]),
        tensord.cat([source]),
        *torch_store.loader(source, 8),
        *torch_store.loader(source, 4, shuffle=True),
        queue.get(),
        learner.sample(8),
        learner.rows(),
        next(learner.batches(8)),
    ]
    if readonly:  # or else views are meant to write through
        batches += [source, source[0], source[2:], *source.split(4)]
    for batch in batches:
        assert batch["x"].add_(1).eq(1).all()
    assert not data["x"].any()
    assert not buffer.rows()["x"].any()


def test_dropping_the_last_array_frees_it_without_the_cycle_collector(torch_store):
    gc.disable()
    try:
        td = torch_store.tensordict({"image": torch.ones(4, 1 << 20), "label": torch.ones(4)}, [4])
        image, label = td["image"][1:], td["label"]
        del td
        assert torch_store.stats()["used_bytes"] == 16 * 2**20 + 256
        del image
        assert torch_store.stats()["used_bytes"] == 256  # a label does not keep its image
        del label
        assert torch_store.stats()["used_bytes"] == 0
    finally:
        gc.enable()


def test_importing_and_using_it_loads_no_framework():
    code = """
        with tensord.launch() as store:
            store.put("x", {"x": [1, 2]}, [2])[[1]]["x"]
        print([name for name in ("torch", "jax", "tensordict") if name in sys.modules])
    """
    assert output_of(code) == "[]"


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_clone_keeps_the_order_of_the_strides_and_other_copies_are_contiguous(store, order):
    real = torch.arange(4 * 5 * 6 * 2, dtype=torch.int32).reshape(4, 5, 6, 2)
    turned = store.put("x", {"x": real}, [4, 5, 6]).permute(*order)
    real = real.permute(*order, 3)
    for index in np.s_[:], np.s_[1:, ::2], np.s_[:, 2], np.s_[:, None, 1:3]:
        view, expected = turned[index], real[index].clone()
        clone = view.clone()["x"]
        assert np.array_equal(clone, expected)
        assert clone.squeeze().strides == expected.squeeze().numpy().strides
        assert not np.shares_memory(clone, view["x"])
        for copy in store.put("y", view), store.tensordict(view), view.clone().contiguous():
            assert np.array_equal(copy["x"], expected)
            assert copy["x"].flags.c_contiguous
        del store["y"]


def test_a_clone_gives_each_element_of_an_expanded_leaf_its_own_memory(store):
    values = np.arange(6).reshape(2, 3)
    td = store.tensordict({"x": values}, [2, 3]).transpose(0, 1).unsqueeze(1).expand(3, 4, 2)
    clone = td.clone()["x"]
    assert np.array_equal(clone, np.broadcast_to(values.T[:, None], (3, 4, 2)))
    assert clone.strides == (8, 3 * 8, 12 * 8)
