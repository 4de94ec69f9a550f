"""Adds that are large enough for the writer to fill the buffer's cells itself."""

import os
import signal
import time
from contextlib import ExitStack

import numpy as np
import pytest

import tensord
from replay_support import FORK, forked
from support import MIB, PATIENCE, calls, wait_until

SMALL = 8 << 10  # bytes in a call that goes through the ring


def assert_same(ours, theirs):
    assert list(ours.keys()) == list(theirs.keys())
    for key, leaf in ours.items():
        assert np.array_equal(leaf, theirs[key]), key
    for extra in ("ids", "previous", "priorities"):
        assert np.array_equal(getattr(ours, extra, 0), getattr(theirs, extra, 0)), extra


def random_steps(rng, shape, width):
    return {
        "obs": rng.integers(0, 256, (*shape, width), np.uint8),
        "action": rng.random((*shape, 3)),
        "reward": rng.integers(-8, 8, shape).astype(np.float32),
        "terminated": rng.random(shape) < 0.02,
        "truncated": rng.random(shape) < 0.02,
    }


@pytest.mark.parametrize("environments", [None, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_step": 3, "gamma": 0.5},
        {"sampler": "prioritized"},
        {"sampler": "without_replacement"},
        {"remover": "lowest_priority"},
        {"max_samples": 2},
    ],
    ids=str,
)
def test_large_adds_give_what_the_same_rows_do_in_small_ones(store, options, environments):
    """The model of test_replay_model.py vouches for the small ones."""
    rng, width, capacity = np.random.default_rng(0), 301, 6000
    like = random_steps(rng, (), width) | {"action": np.zeros(3, np.float32)}
    large, small = (store.replay_buffer(None, capacity, like, seed=1, **options) for _ in range(2))
    sized = small.stats()["bytes"]
    writers = large.writer(environments), small.writer(environments)
    piece = SMALL // (width + 32) // (environments or 1)
    for count in rng.choice([1, 20, 60, 700, 5000], 14):
        shape = (count, environments) if environments else (count,)
        steps = random_steps(rng, shape, width)
        mask = rng.random(shape) < rng.choice([0.7, 1])
        priorities = rng.integers(0, rng.choice([1, 4]), shape) if rng.random() < 0.7 else None
        writers[0].extend(steps, mask, priorities)
        for part in (slice(first, first + piece) for first in range(0, count, piece)):
            some = {key: leaf[part] for key, leaf in steps.items()}
            writers[1].extend(some, mask[part], None if priorities is None else priorities[part])
        assert_same(large.rows(), small.rows())
        if len(large) >= 500 and options.get("sampler") != "prioritized":  # that draws by cell
            assert_same(large.sample(500), small.sample(500))
    assert large.stats()["added"] > 1.5 * capacity
    assert small.stats()["bytes"] == sized < large.stats()["bytes"] < 1.15 * sized


@pytest.mark.parametrize(
    ("width", "leaves", "count"),
    [(1, 1, 70_000), (68, 4, 9000), (1001, 4, 300), (37, 200, 100), (150_001, 2, 40), (MIB, 3, 7)],
)
def test_rows_of_any_width_come_back_converted_as_they_were_given(store, width, leaves, count):
    rng = np.random.default_rng(0)
    stored = [np.uint8, np.int16, np.float32]
    like = {f"k{at}": np.zeros(width, stored[at % 3]) for at in range(leaves)}
    buffer = store.replay_buffer(None, 2 * count + 1, like)
    for turn in range(5):
        rows = {key: rng.integers(0, 256, (count, width), np.uint8) for key in like}
        if turn % 2:
            rows = {key: leaf.astype(like[key].dtype) for key, leaf in rows.items()}
        if turn == 3:
            rows = {key: np.asfortranarray(leaf) for key, leaf in rows.items()}
        buffer.extend(rows)
        newest = buffer.rows(turn * count)
        assert newest.ids.tolist() == list(range(turn * count, (turn + 1) * count))
        assert all(np.array_equal(newest[key], rows[key]) for key in like)


def uniform_rows(me, first, count, width):
    steps = np.arange(first, first + count)
    return {"me": np.full(count, me), "step": steps, "a": np.repeat(steps[:, None], width, 1) + me}


def assert_whole(rows):
    assert (rows["a"] == (rows["step"] + rows["me"])[:, None]).all()


def extend_and_count(buffer, me, width, returned):
    """Spends most of its time in the call."""
    rows = uniform_rows(me, 0, MIB // 8 // width, width)
    while True:
        buffer.extend(rows)
        returned[me] += len(rows["me"])
        rows["step"] += len(rows["me"])
        rows["a"] += len(rows["me"])


@pytest.mark.parametrize("width", [30, 8192])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_writers_that_are_killed_or_stopped_midway_leave_only_whole_rows(store, number, width):
    capacity = 16 * MIB // 8 // width
    like = {key: leaf[0] for key, leaf in uniform_rows(0, 0, 1, width).items()}
    buffer = store.replay_buffer(None, capacity, like)
    sized = buffer.stats()["bytes"]
    returned = FORK.RawArray("q", 12)
    with ExitStack() as stack, tensord.timeout(PATIENCE):
        for me, pause in enumerate(np.random.default_rng(0).uniform(0, 0.004, 12)):
            writer = forked(stack, extend_and_count, buffer, me, width, returned)
            wait_until(lambda me=me: returned[me])
            assert_whole(buffer.sample(capacity // 2))
            time.sleep(pause)
            os.kill(writer.pid, number)
            os.waitid(os.P_PID, writer.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
            rows = buffer.rows()
            assert_whole(rows)
            steps = rows["step"][rows["me"] == me]
            assert (np.diff(steps) == 1).all()
            assert steps[-1] >= returned[me] - 1
            stats = buffer.stats()
            assert (stats["length"], stats["evicted_early"]) == (min(capacity, stats["added"]), 0)
    assert sized < buffer.stats()["bytes"]


def add_and_stay(buffer, row, has_added):
    buffer.add(row)
    has_added.set()
    time.sleep(PATIENCE)


def test_what_writers_may_keep_is_bounded_and_comes_back_when_they_die(store):
    """While anybody has all the cells that can be lent, a writer's rows go through its ring."""
    row = {"a": np.ones(MIB // 32, np.uint8)}
    buffer = store.replay_buffer("replay", 512, row)
    sized = buffer.stats()["bytes"]

    def holds():
        return next(
            each["holds"] for each in store.stats()["clients"] if each["pid"] == os.getpid()
        )

    def fills_cells_itself():
        """Then it holds the buffer's blocks, beside its lease and its ring."""
        before, writer = holds(), buffer.writer()
        writer.add(row)
        return holds() > before + 2

    with ExitStack() as stack:
        for _ in range(8):
            has_added = FORK.Event()
            forked(stack, add_and_stay, buffer, row, has_added)
            assert has_added.wait(PATIENCE)
        assert not fills_cells_itself()
        assert buffer.stats()["bytes"] <= sized * 9 / 8 + MIB / 2
    wait_until(fills_cells_itself)
    assert (buffer.rows()["a"] == 1).all()


def test_only_a_writer_that_is_alone_gets_more_than_a_portion(store):
    row = {"a": np.ones(2 * MIB, np.uint8)}
    buffer = store.replay_buffer(None, 88, row)  # which lends twelve

    def asks_for(writer, rows):
        before = calls(store, "cells")
        for _ in range(rows):
            writer.add(row)
        return calls(store, "cells") - before

    first, second = buffer.writer(), buffer.writer()
    assert asks_for(first, 11) == 2  # for six each time, and it keeps one
    assert asks_for(second, 8) == 4


def test_a_buffer_that_fills_its_store_takes_large_adds_without_growing():
    with tensord.launch(memory="64M") as store:
        like = {key: leaf[0] for key, leaf in uniform_rows(0, 0, 1, 1000).items()}
        buffer = store.replay_buffer(None, 7500, like)
        sized = buffer.stats()["bytes"]
        for first in range(0, 20_000, 2000):
            buffer.extend(uniform_rows(0, first, 2000, 1000))
        stats = buffer.stats()
        assert (stats["length"], stats["evicted_early"], stats["bytes"]) == (7500, 0, sized)
        newest = buffer.rows(19_900)
        assert_whole(newest)
        assert (newest["step"] == newest.ids).all()


def test_large_and_small_adds_of_several_writers_keep_their_order(store):
    buffer = store.replay_buffer(None, 50_000)
    writers, first = [buffer.writer() for _ in range(3)], 0
    for turn, count in enumerate(np.random.default_rng(0).choice([1, 5, 100, 400], 200)):
        writers[turn % 3].extend(uniform_rows(0, first, count, 40))
        first += count
    rows = buffer.rows()
    assert_whole(rows)
    assert rows["step"].tolist() == list(range(first))


def test_a_forked_child_does_not_fill_the_cells_of_its_parent(store):
    like = {key: leaf[0] for key, leaf in uniform_rows(0, 0, 1, 1000).items()}
    buffer = store.replay_buffer(None, 10_000, like)
    buffer.extend(uniform_rows(0, 0, 10, 1000))
    with ExitStack() as stack:
        forked(stack, buffer.extend, uniform_rows(1, 10, 10, 1000)).join()
    buffer.extend(uniform_rows(0, 20, 10, 1000))
    rows = buffer.rows()
    assert_whole(rows)
    assert rows["step"].tolist() == list(range(30))
