"""`td[index] = other`, both in the client and through the daemon."""

import itertools
import math

import numpy as np
import pytest
import torch

import tensord

NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float8_e4m3fn float8_e5m2 "
NAMES += "float16 bfloat16 float32 float64 complex64 complex128"
DTYPES = [getattr(torch, name) for name in NAMES.split()]
INDICES = [1, slice(1, None), (..., 0), (None, 2), [3, 0], range(2), ([0, 1], [2, 0])]
INDICES += [torch.tensor([True, False, True, False]), torch.eye(4, 3, dtype=torch.bool)]


@pytest.fixture(params=["unnamed", "attached"])
def make(request, torch_store):
    if request.param == "unnamed":
        return torch_store.tensordict
    return lambda data, batch_size: torch_store.put("x", data, batch_size)


def grid():
    return torch.arange(24.0).reshape(4, 3, 2)


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_a_row_broadcasts_and_missing_keys_are_zero_filled(make, torch_store, index):
    td = make({"a": grid()}, [4, 3])
    td[index] = torch_store.tensordict({"a": torch.tensor([-1.0, -2.0]), "n": {"new": 5}})
    picked = torch.zeros(4, 3, dtype=torch.bool)
    picked[index] = True
    assert torch.equal(td["a"], torch.where(picked[..., None], torch.tensor([-1, -2]), grid()))
    assert torch.equal(td["n", "new"], picked * 5)


@pytest.mark.parametrize(
    ("to", "source"),
    [
        (slice(1, None), slice(-1)),
        (slice(-1), slice(1, None)),
        ([3, 2, 1, 0], slice(None)),
        ((slice(3), 0), 0),
        (slice(None), 2),
    ],
)
def test_overlap_acts_as_if_the_source_were_copied(make, to, source):
    td, expected = make({"a": grid()}, [4, 3]), grid()
    td[to] = td[source]
    expected[to] = grid()[source]
    assert torch.equal(td["a"], expected)


def test_leaves_can_be_swapped(make):
    td = make({"a": grid(), "b": -grid()}, [4])
    td.update_({"a": td["b"], "b": td["a"]})
    assert torch.equal(td["a"], -grid())
    assert torch.equal(td["b"], grid())


@pytest.mark.parametrize(
    ("index", "rows", "last", "error"),
    [
        (slice(2), 3, torch.ones(3, 3, 2), RuntimeError),
        (slice(2), 2, torch.ones(2, 3, 5), RuntimeError),
        (slice(2), 2, {"c": torch.ones(2)}, RuntimeError),
        ([0, 4], 2, torch.ones(2, 3, 2), IndexError),
    ],
)
def test_a_failed_write_changes_nothing(make, torch_store, index, rows, last, error):
    td = make({"a": grid(), "b": grid()}, [4])
    source = {"new": torch.ones(rows), "a": torch.ones(rows, 3, 2), "b": last}
    with pytest.raises(error) as caught:
        td[index] = torch_store.tensordict(source, [rows])
    assert isinstance(caught.value, tensord.Error)
    assert list(td.keys()) == ["a", "b"]
    assert torch.equal(td["a"], grid())


@pytest.mark.parametrize("index", [slice(0, 3), [2, 1, 0]], ids=str)
@pytest.mark.parametrize("shape", [(2,), (2, 3, 2), (3, 2)], ids=str)
def test_among_rows_the_error_names_the_key_that_is_not(make, index, shape):
    td = make({"a": grid(), "inner": {"b": grid()}, "c": grid()}, [4])
    rows = torch.ones(3, 3, 2)
    with pytest.raises(RuntimeError, match=r'^key \("inner", "b"\): shape'):
        td[index] = {"a": rows, "inner": {"b": torch.ones(shape)}, "c": rows}
    assert torch.equal(td["a"], grid())


def test_an_expanded_entry_takes_only_a_fill(make):
    td = make({"a": torch.ones(1)}, [1])
    with pytest.raises(RuntimeError, match=r"expanded"):
        td.expand(3).set_("a", torch.arange(3))
    td.expand(3).zero_()
    assert td["a"].item() == 0


@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 1, 1)])
def test_a_mask_may_end_in_sizes_of_one(make, shape):
    td, mask = make({"a": grid()}, [4, 3]), torch.tensor([True, False, False, True]).reshape(shape)
    td.masked_fill_(mask, -1)
    assert td["a"].eq(-1).sum() == td.masked_select(mask)["a"].eq(-1).sum() == 12
    with pytest.raises(RuntimeError, match="booleans"):
        td.masked_fill_(mask.long(), 0)
    with pytest.raises(IndexError):
        td.masked_fill_(mask[1:], 0)


def samples(source, target):
    """Converting a float that is out of an integer's range is not defined."""
    if not (source.is_floating_point or source.is_complex):
        return torch.tensor([0, 1, -1, 17, 127, 300, -300, 2049, 70000, 2**40 + 1]).to(source)
    numbers = [0, 0.3, 1, 1.5, 2.5, 17, 100]
    if target.is_floating_point or target.is_complex or target == torch.bool:
        numbers += [-0.0, -2.7, 1e-3, 1e-7, 1e-40, 448, 465, 61440, 65520, 1e39, math.inf, math.nan]
    numbers = torch.tensor(numbers, dtype=torch.float64)
    return (torch.complex(numbers, numbers.flip(0)) if source.is_complex else numbers).to(source)


@pytest.mark.filterwarnings("ignore:Casting complex")
def test_dtypes_convert_as_in_torch(make):
    for source, target in itertools.product(DTYPES, DTYPES):
        given = samples(source, target)
        td = make({"a": torch.zeros(len(given), dtype=target)}, [len(given)])
        td[:] = {"a": given}
        assert str(td["a"].tolist()) == str(given.to(target).tolist()), (source, target)


@pytest.mark.parametrize(
    ("dtype", "fitting", "too_far"),
    [
        (torch.uint8, [0, 255, 3.7], [256, -1, 1e3, math.nan]),
        (torch.int8, [-128, 127], [128, -129, math.inf]),
        (torch.int64, [2**63 - 1, -(2**63)], [2**63, 2.0**63]),
        (torch.uint64, [2**64 - 1], [-1]),
    ],
)
def test_a_number_must_fit_an_integer_leaf(make, dtype, fitting, too_far):
    td = make({"real": torch.zeros(2), "a": torch.zeros(2, dtype=dtype)}, [2])
    for number in too_far:
        with pytest.raises(RuntimeError, match=r'"a".*does not fit'):
            td[0] = number
        with pytest.raises(RuntimeError, match=r"does not fit"):
            td.fill_("a", number)
        for index in (0, slice(None), [1, 0]):
            with pytest.raises(RuntimeError, match=r'"a".*does not fit'):
                td[index] = {"real": 1, "a": number}
        with pytest.raises(RuntimeError, match=r'"a".*does not fit'):
            td[0].set_("a", number)
        with pytest.raises(RuntimeError, match=r'"a".*does not fit'):
            tensord.lazy_stack([td, td])[:, 0] = {"a": number}
    assert not td["real"].any()
    for number in fitting:
        assert td.fill_("a", number)["a"].tolist() == [int(number)] * 2
        td.zero_()[1] = {"a": number}
        assert td["a"].tolist() == [0, int(number)]


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "int64", "complex128"])
@pytest.mark.parametrize("width", [67, 257, 2049, 8193, 16385, 70001])
def test_wide_rows_are_written_as_numpy_writes_them(store, dtype, width):
    random = np.random.default_rng(width)
    expected = random.integers(0, 100, (11, width + 3)).astype(dtype)
    td = store.put("x", {"a": expected}, expected.shape)
    for rows in (slice(1, None), slice(0, None, 2), [7, 2, 7, 7, 0, 2]):
        for index in (rows, (rows, slice(1, width + 1))):
            values = random.integers(0, 100, expected[index].shape)
            for source in (values.astype(dtype), values.astype("float64"), int(values[0, 0])):
                td[index] = source if isinstance(source, int) else {"a": source}
                expected[index] = source
                assert np.array_equal(td["a"], expected)


def test_a_failed_fill_names_its_key(make):
    td = make({"n": {"a": torch.zeros(2, dtype=torch.uint8)}, "b": torch.zeros(2)}, [2])
    for handle in (td, tensord.lazy_stack([td, td])):
        with pytest.raises(RuntimeError, match=r'^key \("n", "a"\): 256 does not fit uint8$'):
            handle.fill_(("n", "a"), 256)
        for key in (("n", "c"), ("b", "c")):
            with pytest.raises(KeyError, match='"c"'):
                handle.fill_(key, 1)
    assert td.fill_(("n", "a"), 255)["n", "a"].tolist() == [255, 255]
    assert td.fill_("n", 3)["n", "a"].tolist() == [3, 3]
    assert not td["b"].any()
