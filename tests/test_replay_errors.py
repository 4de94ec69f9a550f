"""What a replay buffer refuses, and what it does when memory runs short."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensord
from replay_support import numbered
from support import MIB, PATIENCE, assert_clean_exit, in_a_loop, start_daemon
from tensord._errors import ReadOnly

ROW = {"obs": np.zeros(3, np.float32), "in": {"count": np.uint8(0)}, "reward": 0}


@pytest.fixture
def small_store(folder):
    daemon = start_daemon(os.path.join(folder, "s"), "--memory", "32MiB")
    with tensord.connect(daemon.socket, "numpy") as store:
        yield store
    assert_clean_exit(daemon)


def twice(row):
    return {key: twice(v) if isinstance(v, dict) else np.stack([v, v]) for key, v in row.items()}


def test_a_bad_row_is_refused_by_every_way_in(store):
    buffer = store.replay_buffer(None, 9, ROW)
    for row, error, words in [
        ({"obs": ROW["obs"], "reward": 0}, KeyError, 'lacks key "in"'),
        (ROW | {"more": 1}, KeyError, '"more"'),
        (ROW | {"in": {"other": 1}}, KeyError, '"count"'),
        (ROW | {"in": 1}, ValueError, "has keys"),
        (ROW | {"obs": np.zeros(4)}, ValueError, "obs.*shape"),
        (ROW | {"obs": 0.0}, ValueError, "obs.*shape"),
        (ROW | {"obs": np.zeros(3, complex)}, ValueError, "complex"),
        (ROW | {"reward": 0.5}, ValueError, r"reward.*0\.5 does not fit int64"),
        (ROW | {"reward": np.nan}, ValueError, "does not fit"),
        (ROW | {"in": {"count": 256}}, ValueError, "count.*256 does not fit uint8"),
        (ROW | {"in": {"count": -1}}, ValueError, "does not fit"),
        (ROW | {"reward": "one"}, TypeError, "reward"),
    ]:
        with pytest.raises(error, match=words):
            buffer.add(row)
        for add in (buffer.extend, buffer.writer(2).add):
            with pytest.raises(error, match=words):
                add(twice(row))
    with pytest.raises(ValueError, match=r"0\.5"):
        buffer.extend(twice(ROW) | {"reward": [1, 0.5]})
    for add, rows in [(buffer.writer(3).add, twice(ROW)), (buffer.extend, ROW)]:
        with pytest.raises(ValueError, match="shape"):
            add(rows)
    buffer.add({"reward": 2.0, "in": {"count": True}, "obs": np.full(3, 0.1)})
    (row,) = buffer.rows()
    assert (row["reward"], row["in", "count"], row["obs"][0]) == (2, 1, np.float32(0.1))
    assert buffer.stats()["added"] == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1, -1e-9, [1, 2], 1j, "high"])
def test_a_bad_priority_changes_nothing(store, bad):
    buffer = numbered(store, 3, 9, sampler="prioritized")
    several = bad if isinstance(bad, list) else [5, 5, bad]
    for call in (
        lambda: buffer.add({"n": 3}, bad),
        lambda: buffer.extend({"n": [3, 4, 5]}, several),
        lambda: buffer.update_priorities([0, 1, 2], several),
    ):
        with pytest.raises((ValueError, TypeError)):
            call()
    assert buffer.rows().priorities.tolist() == [1] * 3


def test_a_refused_first_row_fixes_no_keys(store):
    buffer = store.replay_buffer(None, 9)
    for call in (
        lambda: buffer.add({}),
        lambda: buffer.add({"a": 0}, priority=np.nan),
        lambda: buffer.writer(2).add({"b": [0, 0]}, mask=[1, 0]),
        lambda: buffer.writer(2).add({"c": [0, 0, 0]}),
        lambda: buffer.extend({"d": [0, 0], "e": [0]}),
    ):
        with pytest.raises(tensord.Error):
            call()
    buffer.add({"n": 1})
    assert list(buffer.rows().keys()) == ["n"]


def test_bad_calls_are_refused(store):
    buffer = numbered(store, 3, 9)
    distinct = store.replay_buffer(None, 9, sampler="without_replacement", min_size=1)
    for call, error, words in [
        (lambda: buffer.sample(0), ValueError, "from 1"),
        (lambda: buffer.sample(2**62, length=4), ValueError, "from 1"),
        (lambda: buffer.sample(2**30), tensord.Error, None),
        (lambda: buffer.sample(beta=np.nan), ValueError, "beta"),
        (lambda: buffer.sample(length=0), ValueError, "length"),
        (lambda: buffer.sample(pad=True), ValueError, "pad needs"),
        (lambda: buffer.sample(length=2), KeyError, "end_episode"),
        (lambda: buffer.sample(length=10), ValueError, "never"),
        (lambda: distinct.sample(10), ValueError, "never"),
        (lambda: distinct.sample(1, length=2), ValueError, "windows need"),
        (lambda: distinct.rows(), ValueError, "no row"),
        (lambda: store.replay_buffer(None).sample(), ValueError, "empty"),
        (lambda: buffer.take([0, 3]), IndexError, "id 3"),
        (lambda: buffer.take([-1]), IndexError, "id -1"),
        (lambda: buffer.take([[0]]), IndexError, "one dimension"),
        (lambda: buffer.take([0.5]), TypeError, "integers"),
        (lambda: buffer.rows(-1), ValueError, "negative"),
        (lambda: buffer.update_priorities([0, 3], 5), IndexError, "id 3"),
        (lambda: buffer.update_priorities([0] * 70_000 + [3], 5), IndexError, "id 3"),
        (lambda: buffer.writer(0), ValueError, "num_envs"),
        (lambda: buffer.writer(2).add({"n": [0, 1]}, [0, 1]), TypeError, "booleans"),
        (lambda: buffer.writer(2).end_episode([True] * 3), ValueError, "mask of shape"),
        (lambda: buffer.set_limits(min_size=10), ValueError, "min_size"),
        (lambda: buffer.set_limits(samples_per_insert=np.inf), ValueError, "samples_per_insert"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert buffer.rows().priorities.tolist() == [1] * 3
    assert buffer.stats()["sampled"] == 0


def test_a_read_only_handle_only_reads(store):
    numbered(store, 3)
    buffer = store.get("replay", readonly=True)
    changes = lambda: buffer.add({"n": 1}), lambda: buffer.update_priorities([0], 1)
    for call in (*changes, buffer.empty, buffer.set_limits):
        with pytest.raises(ReadOnly):
            call()
    assert set(buffer.sample(99)["n"]) == {0, 1, 2}
    store.replay_buffer("queue", 9, sampler="oldest").add({"n": 0})
    with pytest.raises(ReadOnly, match="removes"):
        store.get("queue", readonly=True).sample(1)


@pytest.mark.parametrize("name", ["replay", None])
def test_bad_options_leave_no_name_behind(store, name):
    for options, words in [
        ({"capacity": 0}, "capacity"),
        ({"sampler": "best"}, "sampler"),
        ({"alpha": np.nan}, "alpha"),
        ({"gamma": 1.5}, "gamma"),
        ({"n_step": 0}, "n_step"),
        ({"min_size": 10}, "min_size"),
        ({"like": {}}, "at least one leaf"),
        ({"frame_stack": {"obs": 0}}, "frame_stack"),
        ({"frame_stack": {"obs": 2}}, "no multiple"),
        ({"frame_stack": {"gone": 2}}, '"gone"'),
        ({"next_keys": {"reward": "obs"}}, "one shape and dtype"),
        ({"next_keys": {"obs": "obs"}}, "two keys"),
        ({"done_keys": ["gone"]}, '"gone"'),
        ({"n_step": 2}, "floats"),
        ({"n_step": 2, "like": {"x": 0}}, "reward_key"),
        ({"n_step": 2, "like": {"reward": 0.0, "discount": 0.0}}, '"discount"'),
        ({"capacity": 3000, "like": {"x": np.zeros(MIB, np.uint8)}}, "3000 such rows does not fit"),
    ]:
        with pytest.raises(tensord.Error, match=words):
            store.replay_buffer(name, **{"capacity": 9, "like": ROW} | options)
        assert store.keys() == []


def test_a_name_that_exists_needs_exist_ok_and_the_same_settings(store):
    numbered(store, 3, 9, sampler="prioritized")
    store.put("data", {})
    for options in ({}, {"capacity": 9, "sampler": "prioritized", "like": {"n": 0}}):
        assert len(store.replay_buffer("replay", exist_ok=True, **options)) == 3
    for name, options, words in [
        ("replay", {"exist_ok": False}, "exist_ok"),
        ("replay", {"capacity": 8}, "another capacity"),
        ("replay", {"sampler": "oldest"}, "another sampler"),
        ("replay", {"frame_stack": {"n": 1}}, "frame_stack"),
        ("replay", {"like": {"m": 0}}, '"n"'),
        ("data", {}, '"data"'),
    ]:
        with pytest.raises(tensord.Error, match=words):
            store.replay_buffer(name, **{"exist_ok": True} | options)
    assert store["replay"].settings["capacity"] == 9


def test_a_first_row_that_cannot_fit_is_refused_and_another_may_follow(small_store):
    buffer = small_store.replay_buffer("replay", 100)
    with pytest.raises(tensord.StoreFull, match="does not fit"):
        buffer.add({"x": np.zeros(MIB, np.uint8)})
    with pytest.raises(tensord.StoreFull, match="does not fit"):
        small_store.replay_buffer("replay", like={"x": np.zeros(MIB, np.uint8)}, exist_ok=True)
    buffer.add({"n": 1})
    assert len(small_store["replay"]) == 1


def test_frames_that_do_not_overlap_cost_rows_and_leave_room_to_sample(small_store):
    buffer = small_store.replay_buffer(None, 2000, frame_stack={"obs": 4})
    for number in range(2500):
        buffer.add({"obs": np.arange(4 * number, 4 * number + 4).repeat(1000)})
    stats = buffer.stats()
    assert 700 < stats["length"] == 2500 - stats["evicted_early"] < 2000
    for batch in itertools.islice(buffer.batches(16), 20):
        assert batch.ids.min() >= stats["evicted_early"]
        assert (batch["obs"] == 4 * batch.ids[:, None] + np.arange(4).repeat(1000)).all()
    buffer.writer().add({"obs": np.arange(4000)})
    assert buffer.stats()["added"] == 2501


def test_copying_every_row_of_a_full_store_does_not_cost_the_rows(small_store):
    buffer = small_store.replay_buffer(None, 220)
    row = {"x": np.ones(8192)}
    for _ in range(220):
        buffer.add(row)
    with ThreadPoolExecutor(1) as pool:  # the copy takes nearly all the memory that is left
        writing = pool.submit(lambda: [buffer.add(row) for _ in range(5000)])
        while not writing.done():
            assert len(buffer.rows()) >= 219
        writing.result()
    stats = buffer.stats()
    assert (stats["added"], stats["evicted_early"]) == (5220, 0)


def test_samples_of_a_full_store_do_not_cost_the_rows_that_they_leave_out():
    rows = {"x": np.ones((2000, 15_000), np.uint8)}
    with tensord.launch(memory="256MiB") as store, tensord.connect(store.socket) as actor:
        buffer = store.replay_buffer("buffer", 2000)
        buffer.extend(rows)
        _rest = store.zeros({"x": np.uint8(0)}, [228 * MIB - store.stats()["used_bytes"]])
        add = actor["buffer"].extend
        with in_a_loop(lambda _: add({"x": rows["x"][:200]})):
            while buffer.stats()["added"] < 100_000:
                buffer.sample(1500)
        assert buffer.stats()["evicted_early"] == 0


@pytest.mark.parametrize("action", ["empty", "save"])
def test_rows_that_wait_for_a_copy_count_as_added(action, tmp_path):
    rows, path = {"x": np.ones((640, 4000), np.uint8)}, tmp_path / "buffer.tensord"
    with tensord.launch(memory="1GiB") as store, ThreadPoolExecutor(1) as pool:
        buffer = store.replay_buffer(None, 640, {"x": rows["x"][0]})
        _rest = store.zeros({"x": np.uint8(0)}, [900 * MIB - store.stats()["used_bytes"]])
        for turn in range(1, 21):
            buffer.extend(rows)
            copying = pool.submit(lambda: len(buffer.sample(25_000)))
            while buffer.stats()["sampled"] < turn * 25_000 and not copying.done():
                pass
            for _ in range(14):  # more than it has spare cells for
                buffer.add({"x": rows["x"][0]})
            if action == "empty":
                buffer.empty()
            else:
                store.save(buffer, path)
            copying.result()
            stats = (buffer if action == "empty" else store.load(None, path)).stats()
            assert (stats["added"], stats["length"]) == (turn * 654, 640 * (action == "save"))


def test_a_writer_whose_own_frames_would_fill_the_store_is_refused(small_store):
    buffer = small_store.replay_buffer(None, 4, frame_stack={"obs": 1})
    refused = buffer.writer(600)
    with pytest.raises(tensord.StoreFull, match="600 more environments"):
        refused.add({"obs": np.zeros((600, 8192))}, timeout=PATIENCE)
    buffer.extend({"obs": np.ones((4, 8192))}, timeout=PATIENCE)
    stats = buffer.stats()
    assert (stats["length"], stats["writers"]) == (4, 1)


def test_a_min_size_that_the_store_has_no_room_for_is_an_error(small_store):
    buffer = small_store.replay_buffer(None, 2000, frame_stack={"obs": 4}, min_size=1900)
    for number in range(1500):
        buffer.add({"obs": np.arange(4 * number, 4 * number + 4).repeat(1000)})
    with pytest.raises(tensord.StoreFull, match="below min_size"):
        buffer.sample(1, timeout=PATIENCE)


def test_a_min_size_is_waited_for_again_once_there_is_room(small_store):
    buffer = small_store.replay_buffer(None, 1000, frame_stack={"obs": 4}, min_size=900)
    rows = np.arange(4 * 900).repeat(500).reshape(900, -1)
    small_store.put("rest", {"x": np.zeros(20 * MIB, np.uint8)})
    buffer.extend({"obs": rows})
    with pytest.raises(tensord.StoreFull, match="below min_size"):
        buffer.sample(1, timeout=PATIENCE)
    del small_store["rest"]
    with pytest.raises(tensord.Timeout):
        buffer.sample(1, timeout=0.01)
    buffer.extend({"obs": rows})
    assert len(buffer.sample(1, timeout=PATIENCE)) == 1


def test_a_min_size_that_fits_is_waited_for_after_samples_have_used_rows_up(small_store):
    options = {"frame_stack": {"obs": 4}, "sampler": "oldest", "min_size": 100}
    buffer = small_store.replay_buffer(None, 2000, **options)
    buffer.extend({"obs": np.arange(4 * 1200).repeat(1000).reshape(1200, -1)})
    assert buffer.stats()["evicted_early"] > 0
    while len(buffer) >= 100:
        buffer.sample(20)
    with pytest.raises(tensord.Timeout):
        buffer.sample(20, timeout=0.01)


def test_n_step_returns_need_to_know_where_episodes_end(store):
    rows = {"reward": np.ones(3), "over": [False, True, False], "cut": [True, False, False]}
    options = {"sampler": "oldest", "n_step": 3, "gamma": 0.5}
    unaware = store.replay_buffer(None, 9, **options)
    told = store.replay_buffer(None, 9, done_keys=["over"], truncated_key="cut", **options)
    endless = store.replay_buffer(None, 9, done_keys=[], **options)
    for buffer in (unaware, told, endless):
        buffer.extend(rows)
    with pytest.raises(KeyError, match="n-step returns need to know"):
        unaware.sample(3)
    assert told.sample(3)["discount"].tolist() == [0.5, 0, 0.5]
    assert endless.sample(3)["reward"].tolist() == [1.75, 1.5, 1]


def test_nested_next_keys_pair_up_by_name(store):
    buffer = store.replay_buffer(None, 9, next_keys={"next_obs": "obs"})
    buffer.add({"obs": {"a": 1, "b": np.ones(2)}, "next_obs": {"b": np.zeros(2), "a": 2}})
    assert buffer.sample(1)["next_obs", "a"].tolist() == [2]
