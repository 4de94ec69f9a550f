"""Getting, setting and regrouping keys, on unnamed and on attached handles."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensord


@pytest.fixture(params=["unnamed", "attached"])
def td(request, store):
    data = {"a": np.arange(6.0).reshape(3, 2), "n": {"b": np.arange(3), "m": {"c": np.ones(3)}}}
    return store.tensordict(data, [3]) if request.param == "unnamed" else store.put("x", data, [3])


def leaves(td):
    return list(td.keys(include_nested=True, leaves_only=True))


@pytest.mark.parametrize("key", ["z", ("n", "z"), ("z", "b"), ("a", "z")])
def test_a_missing_key(td, key):
    assert td.get(key) is None
    assert td.get(key, 5) == 5
    assert td.pop(key, 5) == 5
    assert key not in td
    for call in (td.__getitem__, td.pop, td.del_, td.select, lambda key: td.set_(key, np.ones(3))):
        with pytest.raises(KeyError, match=r"z") as caught:
            call(key)
        assert isinstance(caught.value, tensord.Error)


def test_tuple_keys_nest_and_give_one_object(td):
    assert td["n", "m", "c"] is td[("n", ("m", ("c",)))] is td["n"]["m"]["c"]
    td["p", "q"] = np.zeros(3)
    assert td["p"].batch_size == (3,)


def test_a_nested_tensordict_may_have_more_batch_dimensions(td, store):
    td["wide"] = store.tensordict({"d": np.zeros((3, 4, 5))}, [3, 4])
    assert td[1:]["wide"].batch_size == (2, 4)
    with pytest.raises(RuntimeError):
        td["wide", "e"] = np.zeros(3)


def test_wrong_leading_dimensions_name_the_key_and_both_shapes(td):
    with pytest.raises(RuntimeError, match=r'"n", "z".*\[4, 2\].*\[3\]'):
        td.update({"fine": np.zeros(3), "n": {"z": np.zeros((4, 2))}})
    assert "fine" not in td


def test_setdefault_delete_rename_and_update(td):
    assert td.setdefault("a", np.zeros(3)) is td["a"]
    assert td.setdefault("z", np.ones(3)).tolist() == [1, 1, 1]
    del td["n", "m"]
    td.rename_key_("z", ("n", "y")).update({"n": {"w": np.ones(3)}})
    assert leaves(td) == ["a", ("n", "b"), ("n", "y"), ("n", "w")]
    with pytest.raises(KeyError):
        td.rename_key_("a", ("n", "b"), safe=True)


def test_a_renamed_dict_takes_edits_under_its_new_key(td):
    leaf, before = td["a"], td["n"]
    td.rename_key_("n", "o").rename_key_("a", "z")
    td["o"]["new"] = np.ones(3)
    td["o", "newer"] = np.ones(3)
    assert list(td.clone()["o"].keys()) == list(td["o"].keys()) == ["b", "m", "new", "newer"]
    assert list(before.keys()) == ["b", "m"]
    assert td["z"] is leaf


@pytest.mark.parametrize("key", [("n",), ("n", "m")])
@pytest.mark.parametrize(
    "remove",
    [
        lambda td, key: td.pop(key),
        lambda td, key: td.rename_key_(key, "other"),
        lambda td, key: td.rename_key_("a", key),
        lambda td, key: td.set(key, np.ones(3)),
        lambda td, key: td.set(key, {"other": np.ones(3)}),
    ],
)
def test_a_nested_handle_keeps_the_last_keys_of_its_entry(td, key, remove):
    nested = td[key]
    td[(*key, "new")] = np.ones(3)
    remove(td, key)
    assert "new" in nested


def test_a_dict_that_is_taken_out_and_put_back_takes_edits(td):
    td["n", "m"] = td.pop(("n", "m"))
    td["n", "m"]["new"] = np.ones(3)
    assert list(td.clone()["n", "m"].keys()) == ["c", "new"]


@pytest.mark.parametrize(
    "write",
    [
        lambda td, value: td.set_(("n", "b"), value),
        lambda td, value: td.set_("n", {"b": value}),
        lambda td, value: td.set(("n", "b"), value, inplace=True),
        lambda td, value: td.set("n", {"b": value, "new": value}, inplace=True),
        lambda td, value: td.update_({"n": {"b": value}}),
        lambda td, value: td.update({"n": {"b": value}, "new": value}, inplace=True),
    ],
)
def test_writing_in_place_keeps_the_memory(td, write):
    before = td["n", "b"]
    assert write(td, np.array([7, 8, 9])) is td
    assert td["n", "b"] is before
    assert before.tolist() == [7, 8, 9]


def test_update_in_place_refuses_an_unknown_key(td):
    with pytest.raises(KeyError, match=r"z"):
        td.update_({"a": np.zeros((3, 2)), "z": np.zeros(3)})
    assert td["a"].any()


@pytest.mark.parametrize("error", [ValueError, RuntimeError])
def test_a_write_in_place_must_fit(td, error):
    with pytest.raises(error, match='"a"'):
        td.set_("a", np.zeros((3, 5)))


def test_an_outside_array_is_copied_and_a_stored_one_shared(td):
    outside = np.zeros(3)
    td["copied"], td["shared"] = outside, td["a"][:, 0]
    assert not np.shares_memory(td["copied"], outside)
    assert np.shares_memory(td["shared"], td["a"])


@pytest.mark.parametrize(
    ("nested", "leaves_only", "expected"),
    [
        (False, False, {"a", "n"}),
        (False, True, {"a"}),
        (True, True, {"a", ("n", "b"), ("n", "m", "c")}),
        (True, False, {"a", "n", ("n", "b"), ("n", "m"), ("n", "m", "c")}),
    ],
)
def test_listings(td, nested, leaves_only, expected):
    keys, items = td.keys(nested, leaves_only), td.items(nested, leaves_only)
    assert set(keys) == {key for key, _ in items} == expected
    assert {key for key in td.keys(True) if key in keys} == expected
    for (key, entry), value in zip(items, td.values(nested, leaves_only), strict=True):
        assert entry is value is td[key]


def test_regrouping_shares_leaves_and_leaves_the_source_alone(td):
    flat = td.flatten_keys()
    assert leaves(flat) == ["a", "n.b", "n.m.c"]
    assert leaves(flat.unflatten_keys()) == leaves(td)
    assert leaves(td.select(("n", "m"), "z", strict=False)) == [("n", "m", "c")]
    assert leaves(td.exclude(("n", "m"), "z")) == ["a", ("n", "b")]
    assert np.shares_memory(flat["n.b"], td["n", "b"])
    assert td.select("a", inplace=True) is td
    assert leaves(td) == ["a"]


@pytest.mark.parametrize("method", ["flatten_keys", "unflatten_keys"])
def test_keys_that_collide_are_refused(td, method):
    td["n.b"] = np.zeros(3)
    with pytest.raises(KeyError, match=r"n\.b"):
        getattr(td, method)()


def test_a_nested_handle_follows_its_parent(td):
    nested = td["n"]
    nested["x"], td["n", "y"] = np.ones(3), np.ones(3)
    assert ("n", "x") in td
    assert "y" in nested


@pytest.mark.parametrize(
    "derive", [lambda n: n.clone(), lambda n: n.select("m"), lambda n: n.exclude("b")]
)
def test_a_replaced_entry_keeps_its_own_data(td, derive):
    old = td["n"]
    td["n"] = derive(old)
    td["n"].zero_()["new"] = np.ones(3)
    assert old["b"].tolist() == [0, 1, 2]
    assert "new" not in old


def test_many_keys_are_selected_excluded_and_deleted_as_in_a_dict(store):
    rng = random.Random(0)
    keys = [(f"{a}", f"{b}", f"{c}") for a in range(4) for b in range(4) for c in range(20)]
    td = store.tensordict({key: number for number, key in enumerate(keys)})

    def contents(td):
        return {key: int(leaf) for key, leaf in td.items(True, True)}

    whole = contents(td)
    for _ in range(50):
        named = [key[: rng.choice([1, 2, 2] + [3] * 40)] for key in rng.choices(keys, k=30)]
        inside = {key for key in keys if any(key[: len(name)] == name for name in named)}
        assert contents(td.select(*named)) == {key: whole[key] for key in inside}
        rest = [(key, number) for key, number in whole.items() if key not in inside]
        assert list(contents(td.exclude(*named)).items()) == rest
    flat, model = td.flatten_keys(), contents(td.flatten_keys())
    for key in rng.sample(list(model), len(model)):
        del flat[key], model[key]
        assert list(flat.keys()) == list(model)
        assert key not in flat
        assert all(flat.get(other) == number for other, number in model.items())


def as_lists(td):
    """Its keys in order, at every level, and the number in each leaf."""
    return [
        (key, as_lists(entry) if isinstance(entry, (dict, tensord.TensorDict)) else int(entry))
        for key, entry in td.items()
    ]


def edit_both(rng, td, model, number):
    """Sets or deletes one key, perhaps under levels that are missing."""
    *levels, last = key = (*rng.choices("mn", k=rng.choice([0, 0, 1, 2])), rng.choice("abcdefghmn"))
    for level in levels:
        if not isinstance(model.get(level, {}), dict):
            with pytest.raises(KeyError):
                td[key] = number
            return
        model = model.setdefault(level, {})
    if last in model and rng.random() < 0.5:
        del td[key], model[last]
    elif last in "mn" and rng.random() < 0.8:
        td[key], model[last] = {"a": number}, {"a": number}
    else:
        td[key] = model[last] = number


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_single_edits_through_any_handle_agree_with_dicts(store, named, seed):
    rng, whole = random.Random(seed), {}
    with tensord.connect(store.socket) as other:
        roots = [store.put("x", {}), other["x"]] if named else [store.tensordict({})]
        handles, copies = [(root, whole) for root in roots], []
        for _ in range(150):
            td, model = rng.choice(handles + handles[: len(roots)] * 3)
            for _ in range(rng.randrange(8)):  # a run of edits that nothing looks between
                edit_both(rng, td, model, rng.randrange(1000))
            key = rng.choice("mn")
            if isinstance(model.get(key), dict):
                handles.append((td[key], model[key]))
                handles[len(roots) : -6] = []
            if rng.random() < 0.2:
                copies.append((td.exclude(), as_lists(model)))
            present = {id(level) for level in levels_of(whole)}
            handles = [pair for pair in handles if id(pair[1]) in present]
            for td, model in rng.sample(handles, min(2, len(handles))):
                assert as_lists(td) == as_lists(model)
        assert all(as_lists(copy) == then for copy, then in copies)
        if named:
            assert as_lists(store["x"]) == as_lists(whole)


def levels_of(model):
    yield model
    for entry in model.values():
        if isinstance(entry, dict):
            yield from levels_of(entry)


def test_single_edits_by_threads_and_connections_are_all_kept(store):
    root = store.put("x", {"n": {"m": {}}})

    def edit(number, inner):
        for step in range(300):
            inner[f"{number}.{step}"] = np.array(step)
            assert inner[f"{number}.{step}"] == step
            if step % 3:
                del inner[f"{number}.{step - 1}"]

    with tensord.connect(store.socket) as other, ThreadPoolExecutor(4) as threads:
        handles = [root["n", "m"], root["n", "m"], store["x"]["n"]["m"], other["x"]["n", "m"]]
        list(threads.map(edit, range(4), handles))
        expected = {f"{number}.{step}": step for number in range(4) for step in range(2, 300, 3)}
        for inner in (*handles, store["x"]["n", "m"]):
            assert dict(as_lists(inner)) == expected


def test_keys_set_one_by_one_cannot_outgrow_a_message(store):
    empty = np.zeros(0)
    td = store.put("x", {f"{number:01000}": empty for number in range(16_000)})
    with pytest.raises(tensord.Error, match="message is past the limit"):  # noqa: PT012
        for number in range(16_000, 17_000):
            td[f"{number:01000}"] = empty
    assert list(store["x"].keys()) == list(td.keys())


def test_a_loop_runs_over_the_first_batch_dimension(td):
    assert [row["n", "b"] for row in td] == [0, 1, 2]
    with pytest.raises(TypeError):
        iter(td[0])


@pytest.mark.parametrize(
    "views",
    [
        lambda td: [td[4:6], td[:2], td[1:3]],
        lambda td: [td[:2], td[:4:2], td[3::2]],
        lambda td: [td[:2], td[2:4].clone(), td[4:]],
        lambda td: [td[:2], td[2:4].set("x", td["n", "y"][:2]), td[4:].set("x", td["bits"][:2])],
        lambda td: [td[:2], td[2:4].rename_key_("x", "z").rename_key_("z", "x")],
        lambda td: tensord.lazy_stack([td, td.clone()], 1).split(2),
    ],
)
def test_views_that_are_alike_or_nearly_so_are_joined(store, views):
    x = np.arange(12, dtype=np.float32).reshape(6, 2)
    data = {"x": x, "bits": x.astype(np.int32), "n": {"y": -x, "none": x[:, :0], "m": {}}}
    parts = views(store.tensordict(data, [6]))
    stacked = tensord.stack(parts)
    for key in parts[0].keys(True, True):
        assert stacked[key].tolist() == [part[key].tolist() for part in parts]
