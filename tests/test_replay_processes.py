"""One replay buffer among many processes and threads, some of which die."""

import multiprocessing
import os
import pickle
import signal
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import tensord
from replay_support import FORK, assert_in_proportion, forked, numbered, opened
from support import MIB, PATIENCE, used_becomes, wait_until


def start(stack, store, code, count):
    """Processes that get their number as `me`, and begin together."""
    ready = "me = int(sys.argv[2]); print(); input()\n"
    processes = [
        stack.enter_context(opened(store, ready + textwrap.dedent(code), me)) for me in range(count)
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    return processes


def numbers_from(process):
    return np.array(process.stdout.readline().split(), int)


def test_four_writers_and_four_learners_share_one_set_of_priorities(store):
    write = "[buffer.add({'n': n}, priority=99) for n in range(me, 200, 4)]"
    learn = """
        rows = buffer.rows()
        buffer.update_priorities(rows.ids[me::4], rows["n"][me::4] % 10 + 1)
        while buffer.rows().priorities.max() == 99:
            time.sleep(0.01)
        print(*np.concatenate([buffer.sample(250)["n"] for _ in range(100)]))
    """
    store.replay_buffer("replay", 200, sampler="prioritized")
    with ExitStack() as stack:
        assert [writer.wait() for writer in start(stack, store, write, 4)] == [0] * 4
        draws = [numbers_from(learner) for learner in start(stack, store, learn, 4)]
    assert len({tuple(each) for each in draws}) == 4
    assert_in_proportion(np.bincount(np.concatenate(draws)), (np.arange(200) % 10 + 1) ** 0.6)


def write_uniform_rows(buffer, first, width):
    for number in range(first, 1 << 60, 8):
        buffer.add({"n": number, "a": np.full(width, number), "b": np.full(3, number)})


def assert_whole(batch):
    assert (batch["a"] == batch["n"][:, None]).all()
    assert (batch["b"] == batch["n"][:, None]).all()


@pytest.mark.plain_build
def test_none_is_torn_in_ten_million_rows_from_a_small_ring(store):
    buffer = store.replay_buffer(None, 64, min_size=64)
    with ExitStack() as stack:
        for first in range(3):
            forked(stack, write_uniform_rows, buffer, first, 8)
        seen = set()
        for _ in range(2500):
            batch = buffer.sample(4000)
            assert_whole(batch)
            seen.add(batch["n"][0])
    assert len(seen) > 64


@pytest.mark.parametrize("options", [{}, {"frame_stack": {"a": 2}}, {"max_samples": 9}])
def test_large_batches_are_whole_and_stay_so_while_rows_are_replaced(store, options):
    buffer = store.replay_buffer(None, 16, min_size=16, **options)
    with ExitStack() as stack:
        for first in range(2):
            forked(stack, write_uniform_rows, buffer, first, 8192)
        held = []
        while len(held) < 20 or min(held[-1].ids, default=0) < 500:
            held = [*held[-19:], buffer.sample(100), buffer.rows()]
            assert_whole(held[-2])
        for batch in held:
            assert_whole(batch)


def write_and_count(buffer, me, returned):
    for step in range(1 << 60):
        buffer.add({"me": me, "step": step, "obs": np.arange(step, step + 2).repeat(20)})
        returned[me] = step + 1
        if step % 200 == 199:  # so that the buffer does not fill up
            time.sleep(0.02)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_writers_that_are_killed_or_stopped_lose_nothing_and_hold_nobody_up(store, number):
    buffer = store.replay_buffer(None, 2_000_000, frame_stack={"obs": 2})
    returned = FORK.RawArray("q", 30)
    with ExitStack() as stack, tensord.timeout(PATIENCE):
        for me, pause in enumerate(np.random.default_rng(0).uniform(0, 0.002, 30)):
            writer = forked(stack, write_and_count, buffer, me, returned)
            while not returned[me]:
                time.sleep(1e-4)
            time.sleep(pause)
            os.kill(writer.pid, number)
            os.waitid(os.P_PID, writer.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
            assert len(buffer.sample(8)) == 8
        rows = buffer.rows()
    assert (rows["obs"] == rows["step"][:, None] + np.arange(2).repeat(20)).all()
    for me, count in enumerate(returned):
        steps = rows["step"][rows["me"] == me].tolist()
        assert steps in (list(range(count)), list(range(count + 1)))
    wait_until(lambda: buffer.stats()["writers"] == 0)


def add_in_turn(buffer, me, turn, count):
    for number in range(me, count, 2):
        while turn.value != number:
            os.sched_yield()
        buffer.add({"n": number})
        turn.value += 1


def test_ids_follow_the_order_of_adds_across_writers(store):
    buffer, turn = numbered(store, 0, 5000), FORK.RawValue("q", 0)
    with ExitStack() as stack:
        forked(stack, add_in_turn, buffer, 0, turn, 5000)
        wait_until(lambda: turn.value == 1)
        idle = [buffer.writer() for _ in range(500)]  # which the daemon looks at between the two
        for writer in idle:
            writer.add({"n": 0}, mask=False)
        forked(stack, add_in_turn, buffer, 1, turn, 5000)
        while len(buffer) < 5000:
            pass
    assert (np.diff(buffer.rows()["n"]) == 1).all()


@pytest.mark.parametrize("sampler", ["without_replacement", "oldest"])
def test_learners_never_get_the_same_row(store, sampler):
    numbered(store, 3000, sampler=sampler)
    learn = "print(*(n for _, batch in zip(range(100), buffer.batches(10)) for n in batch['n']))"
    with ExitStack() as stack:
        draws = [numbers_from(learner) for learner in start(stack, store, learn, 3)]
    assert sorted(np.concatenate(draws)) == list(range(3000))


def test_one_of_several_racing_first_rows_fixes_the_keys(store):
    code = """
        try:
            buffer.add({"x": np.full(500 + me % 2, me)})
        except ValueError:
            sys.exit(3)
    """
    buffer = store.replay_buffer("replay", 50_000)
    with ExitStack() as stack:
        codes = [writer.wait() for writer in start(stack, store, code, 4)]
    rows = buffer.rows()["x"]
    odd = rows.shape[1] - 500
    assert (sorted(rows[:, 0]), codes) == ([odd, odd + 2], [3 * odd, 3 - 3 * odd] * 2)


def test_threads_share_a_handle(store):
    buffer = store.replay_buffer(None, 2000, sampler="prioritized")

    def work(first):
        for number in range(first, 2000, 4):
            buffer.add({"n": number, "a": np.full(3000, number), "b": np.full(3, number)})
            batch = buffer.sample(2)
            assert_whole(batch)
            buffer.update_priorities(batch.ids, 2)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert sorted(buffer.rows()["n"]) == list(range(2000))


def add_two(buffer):
    buffer.extend({"n": [len(buffer), 3]})


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_gets_the_buffer_and_starts_an_episode_of_its_own(store, method):
    buffer = store.replay_buffer(None, 9, frame_stack={"n": 1})
    buffer.extend({"n": [0, 2]})
    child = multiprocessing.get_context(method).Process(target=add_two, args=(buffer,))
    child.start()
    child.join()
    buffer.add({"n": 2})
    rows = buffer.rows()
    assert (rows["n"].tolist(), rows.previous.tolist()) == ([0, 2, 2, 3, 2], [-1, 0, -1, 2, 1])
    for unpicklable, words in [(buffer, "rows"), (buffer.writer(), "belongs to its process")]:
        with pytest.raises(TypeError, match=words):
            pickle.dumps(unpicklable)


def test_writers_and_streams_keep_the_buffer_and_then_its_memory_comes_back(store):
    buffer = store.replay_buffer("replay", MIB, {"n": 0})
    writer, batches = buffer.writer(), buffer.batches(2)
    del store["replay"], buffer
    writer.add({"n": 5})
    assert next(batches)["n"].tolist() == [5, 5]
    assert store.stats()["used_bytes"] > 8 * MIB
    del writer, batches
    used_becomes(store, 0)
