"""A failed request changes nothing, and its error names the cause."""

import functools

import numpy as np
import pytest

import tensord

X = np.arange(12.0).reshape(4, 3)


def nest(depth):
    return functools.reduce(lambda inner, _: {"k": inner}, range(depth), 0)


def cycle():
    data = {}
    data["k"] = data
    return data


REFUSALS = [
    (lambda s, td: td[[0, 4]], IndexError, "index 4 is out of bounds for dimension 0 with size 4"),
    (lambda s, td: td[:, -4], IndexError, "index -4 is out of bounds for dimension 1 with size 3"),
    (lambda s, td: td[10**30], IndexError, "out of bounds"),
    (lambda s, td: td[0, 0, 0], IndexError, r"too many indices for batch size \[4, 3\]"),
    (lambda s, td: td[np.ones(5, bool)], IndexError, r"mask of shape \[5\].*\[4\]"),
    (lambda s, td: td[[0, 1], [0, 1, 2]], IndexError, r"\[2\] and \[3\] do not broadcast"),
    (lambda s, td: td[np.zeros(2)], IndexError, "not float64"),
    (lambda s, td: td[1.5], IndexError, "got 1.5"),
    (lambda s, td: td[::-1], ValueError, "step must be greater than zero"),
    (lambda s, td: td[::0], ValueError, "step must be greater than zero"),
    (lambda s, td: td["n", "z"], KeyError, r'\("n", "z"\) not found'),
    (lambda s, td: td.split([1, 1]), RuntimeError, r"\[1, 1\] must add up to 4"),
    (lambda s, td: td.unbind(2), IndexError, "dimension 2 is out of range"),
    (
        lambda s, td: tensord.stack([td, td.exclude(("n", "y"))]),
        RuntimeError,
        '"n".*"y" is in part 0',
    ),
    (
        lambda s, td: tensord.cat([td.exclude("x"), td]),
        KeyError,
        '"x" is in part 1 but not in part 0',
    ),
    (lambda s, td: tensord.stack([td, td[:2]]), RuntimeError, r"\[4, 3\] and part 1 .*\[2, 3\]"),
    (lambda s, td: tensord.stack([]), RuntimeError, "to join"),
    (
        lambda s, td: s.put("td", {"a": {"b": X}}, [5]),
        RuntimeError,
        r'\("a", "b"\).*\[4, 3\].*\[5\]',
    ),
    (lambda s, td: s.put("td", {"a": {"b": np.array(["s"])}}), TypeError, "'a', 'b'.*dtype <U1"),
    (lambda s, td: s.put("td", {"a": X.astype(np.longdouble)}), TypeError, "'a'.*dtype float128"),
    (lambda s, td: s.put("td", {"a": "text"}), TypeError, "'a': a str is not a tensor"),
    (lambda s, td: s.put("td", {"a": [[1], [1, 2]]}), ValueError, "'a'"),
    (lambda s, td: s.put("td", {1: X}), TypeError, "must be a string, not int"),
    (lambda s, td: s.put("td", X), TypeError, "not one array"),
    (lambda s, td: s.put("td", {}, [-1]), RuntimeError, "negative size"),
    (lambda s, td: s.put("td", {"a": X}, device="tpu"), RuntimeError, "tpu"),
    (lambda s, td: s.put("a\0b", {}), ValueError, "NUL"),
    (lambda s, td: s["\x1b[2J\n"], KeyError, r'no "\\x1b\[2J\\x0a"'),
    (lambda s, td: s.__delitem__("absent"), KeyError, '"absent"'),
    (lambda s, td: s.get("td", timeout=-1), ValueError, "timeout"),
    # One past each limit.
    (lambda s, td: s.put("n" * 1025, {}), ValueError, "1025 bytes; the limit is 1024"),
    (lambda s, td: s.put("td", {"k" * 1025: 0}), ValueError, "1025 bytes; the limit is 1024"),
    (lambda s, td: s.put("td", nest(33)), ValueError, "limit is 32 levels"),
    (lambda s, td: s.put("td", cycle()), ValueError, "limit is 32 levels"),
    (lambda s, td: s.put("td", {"a": np.zeros([1] * 33)}), ValueError, "33 dimensions"),
    (lambda s, td: td[(None,) * 31], ValueError, "33 dimensions"),
    (lambda s, td: tensord.stack([td] * 65537), ValueError, "limit is 65536"),
    (lambda s, td: td.expand(2**40, 2**40, 4, 3), ValueError, r"2\^56 elements"),
    (lambda s, td: td.expand(2**40, 4, 3).unbind(), ValueError, "parts; the limit"),
    (lambda s, td: td.expand(2**40, 4, 3).clone(), tensord.StoreFull, "asked for 192.0 TiB"),
    (
        lambda s, td: td[np.zeros((10**5, 1), int), np.zeros(10**5, int)],
        tensord.StoreFull,
        "asks for",
    ),
]


@pytest.mark.parametrize(("attempt", "kind", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_refusal(store, attempt, kind, message):
    td = store.put("td", {"x": X, "n": {"y": -X}}, [4, 3])
    before = store.stats()["used_bytes"], td.version
    with pytest.raises(kind, match=message) as refusal:
        attempt(store, td)
    assert isinstance(refusal.value, tensord.Error)
    del refusal
    assert (store.stats()["used_bytes"], store["td"].version) == before
    assert store.keys() == ["td"]
    assert np.array_equal(store["td"]["n", "y"], -X)


def test_everything_works_at_the_limits(store):
    assert store.put("n" * 1024, {"k" * 1024: 7})["k" * 1024] == 7
    assert store.put("deep", nest(32)).clone()[("k",) * 32] == 0
    assert store.put("dims", {"a": np.ones([1] * 32)}, [1] * 32)[[0]]["a"].ndim == 32
    wide = store.put("wide", {f"k{n}": np.array([n, -n]) for n in range(65536)}, [2])
    assert wide[[1]]["k65535"] == -65535
    with pytest.raises(tensord.Error, match="limit is 65536"):
        wide["one more"] = np.zeros(2)
    rows = store.tensordict({f"{n:0100}": np.arange(65536) for n in range(3)}, [65536])
    assert np.array_equal(tensord.stack(rows.unbind()).values(), rows.values())


def test_a_tree_too_large_for_one_message_is_refused_and_not_named(store):
    with pytest.raises(tensord.Error, match=r"limit of 16\.0 MiB"):
        store.put("large", {f"{n:01024}": 0 for n in range(17000)})
    assert store.keys() == []


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda store: tensord.Store(), r"tensord\.connect"),
        (lambda store: tensord.Loader(store.tensordict({})), r"store\.loader"),
        (lambda store: store.get_or_create("data", {}), "lambda: data"),
        (lambda store: store.queue(None).put(None), r"finish\(\)"),
        (
            lambda store: store.replay_buffer(None).update_priorities(store.tensordict({}), 1),
            r"batch\.ids",
        ),
        (lambda store: tensord.stack([{}, {}]), r"store\.tensordict"),
        (lambda store: store.tensordict({"name": ["a", "b"]}), "only numbers"),
        (lambda store: store.tensordict({"name": "a"}), "encode it"),
        (lambda store: store.tensordict({"a": 1, "b": 2})[["a", "b"]], r"select\("),
    ],
)
def test_a_common_mistake_is_told_what_to_do(store, mistake, advice):
    with pytest.raises(tensord.Error, match=advice):
        mistake(store)
