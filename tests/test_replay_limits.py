"""Rate limits: who waits, and what ends a wait."""

import itertools
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import tensord
from replay_support import numbered, opened
from support import MIB, PATIENCE, wait_until, wait_until_asleep, wait_until_idle
from tensord._ctl import main


def await_waiting(buffer, writers=0, samplers=0):
    def waiting():
        stats = buffer.stats()
        return stats["waiting_writers"], stats["waiting_samplers"]

    wait_until(lambda: waiting() == (writers, samplers), buffer.stats)


def test_sampling_waits_for_min_size(store):
    buffer = store.replay_buffer("replay", 10, min_size=3)
    with opened(store, "print(*set(buffer.sample(200)['n']))") as learner:
        await_waiting(buffer, samplers=1)
        for number in range(3):
            wait_until_asleep(learner.pid)
            buffer.add({"n": number})
        assert learner.stdout.readline() == "0 1 2\n"  # with no other request to prompt the daemon


def test_sampling_waits_for_a_whole_window(store):
    buffer = store.replay_buffer(None, 10, min_size=1)
    buffer.extend({"done": [False, True, False, False]})
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(buffer.sample, 1, length=3, timeout=PATIENCE)
        await_waiting(buffer, samplers=1)
        buffer.add({"done": False})
        assert waiting.result().ids.tolist() == [[2, 3, 4]]


@pytest.mark.parametrize("timeout", [0, 0.02])
def test_waits_run_out_and_change_nothing(store, timeout):
    buffer = numbered(store, 5, 100, min_size=2, samples_per_insert=2, lead=3)
    with pytest.raises(tensord.Timeout, match="learners to catch up"):
        buffer.add({"n": 5}, timeout=timeout)
    buffer.sample(9, timeout=timeout)
    with pytest.raises(tensord.Timeout, match="rows to give"):
        buffer.sample(2, timeout=timeout)
    batches = buffer.batches(2, timeout=timeout)
    with pytest.raises(tensord.Timeout, match="rows to give"):
        next(batches)
    await_waiting(buffer)
    assert (len(buffer), buffer.stats()["sampled"]) == (5, 9)
    buffer.add({"n": 5}, timeout=timeout)
    assert len(next(batches)) == 2


def test_a_lead_stretches_to_the_size_of_a_batch(store):
    buffer = numbered(store, 9, 100, samples_per_insert=1, lead=2)
    for _ in range(3):  # so one process can take both parts in turn
        buffer.sample(9, timeout=PATIENCE)
        for number in range(9):
            buffer.add({"n": number}, timeout=PATIENCE)
        with pytest.raises(tensord.Timeout):
            buffer.add({"n": 9}, timeout=0)


def test_changing_the_limits_starts_and_ends_waits(store):
    buffer = numbered(store, 2, 100)
    with ThreadPoolExecutor(1) as pool, tensord.timeout(PATIENCE):
        buffer.set_limits(min_size=50)
        sampling = pool.submit(buffer.sample, 1, timeout=PATIENCE)
        await_waiting(buffer, samplers=1)
        buffer.set_limits(min_size=None)
        assert len(sampling.result()) == 1

        store["replay"].set_limits(samples_per_insert=1, lead=3)
        adding = pool.submit(lambda: [buffer.add({"n": n}, timeout=PATIENCE) for n in range(20)])
        for lead in (3, 8):
            buffer.set_limits(lead=lead)
            wait_until(lambda lead=lead: len(buffer) == 2 + lead)
            await_waiting(buffer, writers=1)
        buffer.set_limits(samples_per_insert=None)
        adding.result()
    stats = buffer.stats()
    assert [stats[key] for key in ("length", "samples_per_insert", "lead")] == [22, None, 8]


@pytest.mark.parametrize("sampler", ["uniform", "without_replacement", "oldest"])
def test_no_sizes_deadlock_and_samples_never_exceed_the_rate(store, sampler):
    def write(buffer, rows):
        while buffer.stats()["samples_per_insert"]:
            buffer.extend({"n": np.arange(rows)}, timeout=PATIENCE)

    sizes = itertools.product([0.3, 1, 7], [None, 20], [1, 50], [1, 20], [1, 33])
    with ThreadPoolExecutor(1) as pool:
        for rate, min_size, lead, batch_size, rows in sizes:
            limits = {"min_size": min_size, "samples_per_insert": rate, "lead": lead}
            buffer = store.replay_buffer(None, 20, sampler=sampler, **limits)
            writing = pool.submit(write, buffer, rows)
            try:
                for _ in range(5):
                    buffer.sample(batch_size, timeout=PATIENCE)
                    stats = buffer.stats()
                    assert stats["sampled"] <= rate * stats["added"] + 1e-3
            finally:
                buffer.set_limits(samples_per_insert=None)
            writing.result()


@pytest.mark.parametrize("call", ["buffer.sample(9)", "next(buffer.batches(9))", "add()"])
def test_ctrl_c_ends_a_wait_and_the_buffer_still_works(store, call):
    code = f"""
        add = lambda: buffer.add({{"n": 7}})
        try:
            {call}
        except KeyboardInterrupt:
            print(len(buffer), buffer.stats()["sampled"])
            buffer.sample(2), add()
            print(*buffer.rows()["n"])
    """
    buffer = numbered(store, 2, 100, samples_per_insert=1, lead=1)
    with opened(store, code) as process:
        await_waiting(buffer, writers=call == "add()", samplers=call != "add()")
        wait_until_asleep(process.pid)
        process.send_signal(signal.SIGINT)
        assert process.stdout.read() == "2 0\n0 1 7\n"


@pytest.mark.parametrize("rate", [None, 1])
def test_64_writers_and_no_reader_stay_in_budget(store, capsys, rate):
    code = """
        for _ in range(64):
            if not os.fork():
                for n in range(300):
                    buffer.add({"x": np.full(1000, n)})
                os._exit(0)
        print(sum(os.wait()[1] for _ in range(64)))
    """
    buffer = store.replay_buffer("replay", 100, {"x": np.arange(1000)}, samples_per_insert=rate)
    with opened(store, code) as writers:
        try:
            if rate:
                await_waiting(buffer, writers=64)
                assert 100 <= buffer.stats()["added"] < 100 + 64
                assert store.stats()["used_bytes"] < 12 * MIB
                waiters = store.stats()["waiters"]
                assert len({each["pid"] for each in waiters if each["reason"] == "samples"}) == 64
                assert main(["--socket", store.socket, "top", "--interval", "0.01"]) == 0
                assert re.search(
                    r"\b64 .* samplers: replay is rate-limited", capsys.readouterr().out
                )
        finally:
            buffer.set_limits(samples_per_insert=None)
        assert writers.stdout.readline() == "0\n"
    assert buffer.stats()["added"] == 64 * 300
    assert buffer.stats()["bytes"] < MIB


@pytest.mark.plain_build
def test_waiting_uses_no_cpu(store, daemon):
    buffer = numbered(store, 2, samples_per_insert=1, lead=1)
    other = store.replay_buffer("other", min_size=1)
    with ExitStack() as stack:
        calls = "buffer.add({'n': 2})", "store['other'].sample()"
        processes = [daemon, *(stack.enter_context(opened(store, call)) for call in calls)]
        await_waiting(buffer, writers=1)
        await_waiting(other, samplers=1)
        wait_until_idle(processes)


@pytest.mark.parametrize("end", ["close", "death"])
def test_the_end_of_the_connection_ends_every_wait(store, daemon, end):
    full = numbered(store, 2, samples_per_insert=1, lead=1)
    empty, free = store.replay_buffer(None, 9, min_size=1), store.replay_buffer(None, 9)
    free.add({"n": 0})
    with ThreadPoolExecutor(2) as pool:
        waits = [pool.submit(empty.sample), pool.submit(full.add, {"n": 2})]
        await_waiting(full, writers=1)
        await_waiting(empty, samplers=1)
        if end == "close":
            store.close()
        else:
            daemon.kill()
            daemon.wait()
        assert [type(wait.exception(PATIENCE)) for wait in waits] == [tensord.Disconnected] * 2
    for call in (lambda: free.add({"n": 1}), free.end_episode, free.sample, free.rows):
        with pytest.raises(tensord.Disconnected):
            call()


def test_a_writer_notices_a_dead_daemon_without_filling_its_ring(store, daemon):
    buffer = numbered(store, 2)
    daemon.kill()
    daemon.wait()
    time.sleep(0.02)
    with pytest.raises(tensord.Disconnected):
        buffer.add({"n": 2})


def test_the_default_lead_replaces_no_row_that_is_yet_to_be_sampled(store):
    buffer = numbered(store, 10, capacity=10, sampler="oldest", samples_per_insert=1)
    with pytest.raises(tensord.Timeout):
        buffer.add({"n": 10}, timeout=0)
    assert buffer.sample(10)["n"].tolist() == list(range(10))
