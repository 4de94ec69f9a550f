"""Each stated limit can be reached, and one more is an error that names it.

Client and daemon run under caps on address space and CPU time, so a refusal that came only after
the work, or a limit that costs far more than it should, fails.
"""

import functools
import gc
import multiprocessing
import resource
import struct
from contextlib import ExitStack, contextmanager, suppress

import msgpack
import numpy as np
import pytest

import tensord
from confinement import status_bytes
from support import MIB, PATIENCE, assert_clean_exit, calls, start_daemon, wait_until
from test_protocol import E_LIMIT, OK, Client, frame, inline, tree_of

pytestmark = pytest.mark.plain_build

BUDGET = 256 * MIB


def capped(memory=768 * MIB, seconds=10):
    """Runs the test in a child, with a store on a daemon of its own. Each process gets the caps."""

    def run_capped(body, socket):
        most = status_bytes("self", "VmSize") + memory
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
        with tensord.connect(socket) as store:
            body(store)
            gc.collect()  # tracebacks keep the body's handles
            assert store.put("afterwards", {"x": [5, 6]}, [2])[[1]]["x"] == 6

    def decorate(body):
        def test(folder):
            caps = ["prlimit", f"--as={memory}", f"--cpu={seconds}"]
            options = "--memory", str(BUDGET), "--threads", "2"
            daemon = start_daemon(f"{folder}/s", *options, under=caps)
            fork = multiprocessing.get_context("fork")
            client = fork.Process(target=run_capped, args=(body, daemon.socket))
            client.start()
            client.join(4 * PATIENCE)
            client.kill()
            client.join()
            ending = client.exitcode, daemon.poll()
            assert_clean_exit(daemon)
            assert ending == (0, None)

        return test

    return decorate


@contextmanager
def refused(message, kind=ValueError):
    with pytest.raises(kind, match=message) as refusal:
        yield
    assert isinstance(refusal.value, tensord.Error)


def nest(depth, innermost=0):
    return functools.reduce(lambda inner, _: {"k": inner}, range(depth), innermost)


def leaves(count, leaf):
    return {str(number): leaf for number in range(count)}


@capped()
def test_memory(store):
    with refused(r"asked for 256.0 MiB with 256.0 MiB free of 256.0 MiB", tensord.StoreFull):
        store.zeros({"x": np.uint8(0)}, [BUDGET + 1])
    whole = store.zeros({"x": np.uint8(0)}, [BUDGET])
    with refused("0 bytes free of 256.0 MiB", tensord.StoreFull):
        whole[[0]]


@capped()
def test_dimensions(store):
    td = store.put("td", {"a": np.ones([1] * 32)}, [1] * 32)
    assert td[[0]]["a"].ndim == 32
    for attempt in (
        lambda: store.put("td", {"a": np.ones([1] * 33)}),
        lambda: td[None],
        lambda: td[[[0]]],
        lambda: tensord.stack([td]),
        lambda: tensord.lazy_stack([td]),
    ):
        with refused("33 dimensions; the limit is 32"):
            attempt()


@capped()
def test_levels(store):
    deep = store.put("deep", nest(32))
    assert store["deep"].clone()[("k",) * 32] == 0
    store["stacked"] = tensord.lazy_stack([deep["k"]])
    assert store["stacked"][("k",) * 31].tolist() == [0]
    for attempt in (
        lambda: store.put("deep", nest(33)),
        lambda: deep.set(("other",) * 33, 0),
        lambda: deep.set("other", deep),
        lambda: tensord.lazy_stack([deep]),
    ):
        with refused("limit is 32 levels"):
            attempt()


@capped()
def test_elements(store):
    one = store.tensordict({"x": np.array([7])}, [1])
    store["vast"] = one.expand(2**56)
    assert store["vast"][[2**56 - 1]]["x"] == 7
    with refused("store is full", tensord.StoreFull):
        store["vast"].clone()
    with refused(r"limit of 2\^56 elements"):
        one.expand(2**56 + 1)


@capped()
def test_leaves(store):
    wide = store.put("wide", {f"k{n}": np.array([n, -n]) for n in range(65536)}, [2])
    assert wide[[1]]["k65535"] == -65535
    for attempt in (
        lambda: wide.set("one more", np.zeros(2)),
        lambda: wide.set(("one", "more"), np.zeros(2)),
        lambda: store.put("wider", leaves(65537, 0)),
    ):
        with refused("too many leaves; the limit is 65536"):
            attempt()
    assert len(store["wide"].keys()) == 65536


@capped()
def test_members(store):
    rows = store.tensordict({f"{n:0100}": np.arange(65536) for n in range(3)}, [65536])
    parts = rows.unbind()
    assert np.array_equal(tensord.stack(parts).values(), rows.values())
    store["lazy"] = tensord.lazy_stack([part.select(f"{0:0100}") for part in parts])
    assert store["lazy"][[65535, 1]][f"{0:0100}"].tolist() == [65535, 1]
    for join in (tensord.stack, tensord.lazy_stack):
        with refused("the limit is 65536"):
            join([*parts, parts[0]])


@capped()
def test_entries(store):
    member = store.tensordict(leaves(1023, 0))
    members = [member] * 1024  # each is an entry too
    assert len(tensord.lazy_stack(members)[1:]) == 1023
    with refused("too many entries in all; the limit is 1048576"):
        tensord.lazy_stack([*members[1:], member.clone().set("one more", 0)])


@capped(memory=2560 * MIB, seconds=60)
def test_entries_of_a_split(store):
    td = store.tensordict(leaves(4095, np.arange(4096, dtype=np.int16)), [4096])
    assert td.unbind()[-1]["4094"] == 4095


@capped()
def test_too_many_entries_of_a_split(store):
    td = store.tensordict(leaves(96, np.zeros(1)), [1])
    with refused("the limit is 16777216 entries across all parts"):
        td.expand((2**24 + 1) // 97).unbind()


@capped(memory=2048 * MIB, seconds=60)
def test_copies(store):
    part = store.tensordict(leaves(2048, np.ones(1, np.uint8)))
    assert tensord.stack([part] * 4096)["2047"].sum() == 4096


@capped(memory=2048 * MIB, seconds=60)
def test_too_many_copies(store):
    part = store.tensordict(leaves(2049, np.ones(1, np.uint8)))
    with refused("too many separate copies in one request; the limit is 8388608"):
        tensord.stack([part] * 4095)


@capped()
def test_names_and_keys(store):
    longest = "é" * 512
    assert store.put(longest, {longest: {longest: 7}})[longest, longest] == 7
    for attempt in (
        lambda: store.put(longest + "a", {}),
        lambda: store.put("td", {longest + "a": 0}),
        lambda: store.queue(longest + "a"),
        lambda: store.replay_buffer(longest + "a"),
        lambda: store[longest].rename_key_(longest, longest + "a"),
        lambda: store.tensordict({longest: {"": 0}}).flatten_keys(),
    ):
        with refused("1025 bytes; the limit is 1024"):
            attempt()
    assert store.keys() == [longest]


@capped()
def test_a_message(store):
    def request(size):
        return msgpack.packb([1, "derive", [tree_of(inline(np.ones(size, np.uint8)))], [["clone"]]])

    size = 16 * MIB - (len(request(MIB)) - MIB)
    with Client(store.socket) as raw:
        assert len(request(size)) == 16 * MIB
        raw.socket.sendall(frame(request(size)))
        status, [(_, tree)] = raw.reply()
        assert (status, raw.array(tree[1]).sum()) == (OK, size)
        raw.socket.sendall(struct.pack(">I", 16 * MIB + 1))
        status, message = raw.reply()
        assert (status, "limit of 16.0 MiB" in message) == (E_LIMIT, True)


@capped()
def test_a_tree_that_outgrows_a_message(store):
    def long_keys(numbers):
        return {f"{number:01024}": 0 for number in numbers}

    with refused(r"limit of 16\.0 MiB"):
        store.put("large", long_keys(range(17000)))
    assert store.keys() == []
    td = store.put("large", long_keys(range(15900)))
    # Creeps up on the limit: by ever fewer keys, and then by the bytes of one.
    for power in reversed(range(11)):
        with suppress(ValueError):
            td.update(long_keys(range(len(td.keys()), len(td.keys()) + 2**power)))
    last = next(iter(td.keys()))
    td.rename_key_(last, last := "k")
    td["spare"] = 0
    for power in reversed(range(10)):
        with suppress(ValueError):
            td.rename_key_(last, last + "k" * 2**power)
            last += "k" * 2**power
    with refused(r"limit of 16\.0 MiB"):
        td.update(long_keys([99999]))
    assert list(store["large"].keys()) == list(td.keys())


@capped()
def test_steps_of_a_request(store):
    with Client(store.socket) as raw:
        source = tree_of(inline([5]))
        assert raw.derive([source], *[["clone"]] * 64)[0][1] == [5]
        status, message = raw.attempt("derive", [source], [["clone"]] * 65)
        assert (status, message) == (E_LIMIT, "65 steps; the limit is 64")


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 5000, reason="few descriptors")
@capped()
def test_connections(store):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as stack:
        for _ in range(4094):
            stack.enter_context(Client(store.socket))
        assert stack.enter_context(tensord.connect(store.socket)).keys() == []
        with refused("limit of 4096 connections"):
            tensord.connect(store.socket)
    wait_until(lambda: len(store.stats()["clients"]) == 1)


@capped()
def test_waiting_calls(store):
    with Client(store.socket) as raw:
        for number in range(4097):
            raw.send(1 + number, "get", "awaited", False, 0, True)
        assert raw.reply() == (E_LIMIT, "a connection may have at most 4096 calls waiting")
        assert store.stats()["waiting"] == 4096
        store.put("awaited", {})
        assert {raw.reply()[0] for _ in range(4096)} == {OK}


@capped()
def test_unread_replies(store):
    store.put("wide", leaves(1000, 0))
    before = status_bytes(store.pid, "VmHWM")
    with Client(store.socket) as raw:
        requests = frame(msgpack.packb([1, "get", "wide", False, 0, False])) * 1000
        raw.socket.settimeout(1)
        with pytest.raises(TimeoutError):  # the daemon has stopped reading
            [raw.socket.sendall(requests) for _ in range(1000)]
        assert store.keys() == ["wide"]
        assert status_bytes(store.pid, "VmHWM") - before < 8 * MIB
        raw.socket.settimeout(PATIENCE)
        assert {raw.reply()[0] for _ in range(500)} == {OK}


@capped()
def test_unreceived_descriptors(store):
    with Client(store.socket) as raw:
        for _ in range(33):
            raw.send(1, "board")
        wait_until(lambda: calls(store, "board") == 33)
        replies = [raw.reply() for _ in range(33)]
        assert [status for status, _ in replies] == [OK] * 32 + [E_LIMIT]
        assert "read earlier replies" in replies[-1][1]
        assert raw.attempt("board")[0] == OK


@capped()
def test_rows_of_a_buffer(store):
    assert store.replay_buffer("largest", 2**30).stats()["length"] == 0
    with refused("1073741824 such rows does not fit: the store is full", tensord.StoreFull):
        store["largest"].add({"x": True})
    with refused("capacity must be from 1 to 1073741824, not 1073741825"):
        store.replay_buffer("larger", 2**30 + 1)


@capped()
def test_rows_of_a_sample(store):
    buffer = store.replay_buffer(None, 4)
    buffer.extend({"done": np.zeros(4, bool)})
    for rows in ({"batch_size": 2**30}, {"batch_size": 2**29, "length": 2}):
        with refused("the store's budget is 256.0 MiB", tensord.StoreFull):
            buffer.sample(**rows)
    for rows in ({"batch_size": 2**30 + 1}, {"batch_size": 2**29 + 1, "length": 2}):
        with refused("from 1 to 1073741824 rows"):
            buffer.sample(**rows)


@capped()
def test_steps_of_a_return(store):
    buffer = store.replay_buffer(None, 70_000, sampler="oldest", n_step=65536, gamma=1)
    buffer.extend({"reward": np.ones(70_000), "done": np.zeros(70_000, bool)})
    assert buffer.sample(1)["reward"] == 65536
    with refused("n_step must be from 1 to 65536, not 65537"):
        store.replay_buffer(None, 70_000, n_step=65537)


@capped()
def test_environments(store):
    buffer = store.replay_buffer(None, 2**20)
    buffer.writer(2**20).add({"n": np.arange(2**20)})
    assert np.array_equal(buffer.rows()["n"], np.arange(2**20))
    with refused("up to 1048576 environments, not 1048577"):
        buffer.writer(2**20 + 1)


@capped()
def test_frames(store):
    row = {"a": np.arange(1000), "b": np.arange(24)}
    buffer = store.replay_buffer(None, 4, frame_stack={"a": 1000, "b": 24})
    buffer.add(row)
    assert all(np.array_equal(buffer.sample(1)[key][0], row[key]) for key in row)
    with refused("at most 1024 frames"):
        store.replay_buffer(None, 4, row | {"b": np.arange(25)}, frame_stack={"a": 1000, "b": 25})
