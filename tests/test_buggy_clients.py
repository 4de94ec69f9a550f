"""A client that misuses its shared memory or its socket harms only itself."""

import array
import ctypes
import mmap
import os
import random
import re
import socket
import struct
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgpack
import numpy as np
import pytest

from support import MIB, calls, wait_until
from test_protocol import E_INDEX, E_LIMIT, E_PROTOCOL, OK, Client, LaneClient, frame, inline

ROWS = 4096
LANE_HEADER, LANE_BYTES = 384, 66496
RING_HEADER, RING_BYTES = 192, 192 + (128 << 10)


def descriptors_of(daemon):
    return len(os.listdir(f"/proc/{daemon.pid}/fd"))


def heap_of(daemon):
    status = Path(f"/proc/{daemon.pid}/status").read_text()
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", status)[1])


class Witness:
    """A sound client, whose answers must stay right."""

    def __init__(self, store):
        self.store, self.chance = store, np.random.default_rng(0)
        self.data = store.put("data", {"x": np.arange(ROWS)}, batch_size=[ROWS])

    def check(self):
        rows = self.chance.integers(ROWS, size=128)[::2]  # strided, so that the daemon gathers
        np.testing.assert_array_equal(self.data[rows]["x"], rows)

    def await_being_alone(self):
        wait_until(lambda: len(self.store.stats()["clients"]) == 1)
        self.check()


@pytest.fixture
def witness(store, daemon):
    """Beyond what `store` checks, the daemon must end with the descriptors that it began with."""
    witness = Witness(store)
    witness.check()
    before = descriptors_of(daemon)
    yield witness
    witness.await_being_alone()
    wait_until(lambda: descriptors_of(daemon) == before)
    vars(witness).clear()


@contextmanager
def raw_client(store, kind=Client):
    with kind(store.socket) as raw:
        yield raw
    raw.segments.clear()


def reserved(raw, dtype, count):
    """A leaf in a new block, and its memory."""
    (block,) = raw.call("reserve", [count * np.dtype(dtype).itemsize])
    leaf = [dtype, [count], None, block, 0, 0]
    return leaf, raw.array(leaf)


@contextmanager
def meanwhile(action):
    """Repeats the action on a thread. It is given a source of random numbers."""
    ended = threading.Event()

    def repeat():
        chance = np.random.default_rng(1)
        while not ended.wait(0.0001):
            action(chance)

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def test_scribbles_on_a_lane(store, witness):
    chance = random.Random(0)
    for _ in range(60):
        with LaneClient(store.socket) as raw:
            for number in range(1, 20):
                raw.send_by_lane(number, *chance.choice([("reserve", [999]), ("stats",)]))
            for _ in range(chance.randrange(1, 12)):
                word = chance.randrange(chance.choice([LANE_HEADER, 1024, LANE_BYTES]) // 8)
                near = int.from_bytes(raw.lane[8 * word : 8 * word + 8], "little")
                value = chance.choice([chance.getrandbits(64), near + chance.randrange(-99, 99)])
                struct.pack_into("Q", raw.lane, 8 * word, value % 2**64)
                raw.ring()
                witness.check()


def test_a_lane_that_claims_frames_without_end(store, witness):
    notice = frame(msgpack.packb([0, "cancel", 300]))
    with LaneClient(store.socket) as raw:
        raw.lane[LANE_HEADER : LANE_HEADER + raw.RING] = notice * (raw.RING // len(notice))
        raw.words[128 // 8] = 2**62
        raw.ring()
        status, message = raw.reply()
        assert (status, "more bytes than it has room for" in message) == (E_PROTOCOL, True)


def scribble_on_ring(words, chance):
    """Mostly what could be an entry, so that the daemon goes on reading."""
    places = chance.integers(RING_HEADER // 4, 1024, size=8)
    words[places] = chance.integers(2 ** chance.choice([1, 4, 32]), size=8)
    words[0] += int(chance.integers(4))
    if chance.random() < 0.02:
        words[chance.integers(RING_HEADER // 4)] = chance.integers(2**32)


def test_scribbles_on_a_ring_while_another_adds_and_samples(store, witness):
    """Whatever it commits is a row of its own. The other writer's rows stay as they were added."""
    like = {"obs": np.zeros(2, np.int64), "done": False}
    options = {"sampler": "prioritized", "frame_stack": {"obs": 2}}
    buffer = store.replay_buffer("buffer", 1 << 17, like=like, **options)
    first = 1 << 40 | 1 << 20  # which no scribble makes a pair of frames of
    step = first
    for _ in range(12):
        with raw_client(store) as raw:
            leaf, words = reserved(raw, "uint32", RING_BYTES // 4)
            words[:] = 0
            words[RING_HEADER // 4 + 5 :: 20] = 1  # each entry has a row
            raw.call("writer", raw.call("get", "buffer", False, 0, False)[0], leaf[3], 1)
            words[0] = 1
            with meanwhile(lambda chance, words=words: scribble_on_ring(words, chance)):
                for _ in range(40):
                    buffer.add({"obs": np.array([step, step + 1]), "done": False})
                    step += 1
                    assert buffer.sample(32)["obs"].shape == (32, 2)
                    witness.check()
            del words
    obs = buffer.rows()["obs"]
    own = obs[(obs[:, 0] >= first) & (obs[:, 1] - obs[:, 0] == 1)]
    np.testing.assert_array_equal(own[:, 0], np.arange(first, step))
    assert len(obs) > len(own)
    wait_until(lambda: buffer.stats()["writers"] == 1)


def test_the_board_cannot_be_written_to(store, witness):
    """One large word there would hide every later change of keys from the other clients."""
    with Client(store.socket) as raw:
        raw.call("board")
        board = raw.fds[-1]
        with pytest.raises(PermissionError):
            mmap.mmap(board, 0)
        with pytest.raises(PermissionError):
            os.pwrite(board, b"\xff" * 8, 0)
        with mmap.mmap(board, 0, prot=mmap.PROT_READ) as memory:
            words = np.frombuffer(memory, np.uint64)
            address = ctypes.c_void_p(words.ctypes.data)
            assert ctypes.CDLL(None).mprotect(address, 4096, mmap.PROT_WRITE) == -1
            _, slot, revision, *_ = raw.call("get", "data", False, 0, False)
            witness.data["y"] = np.zeros(ROWS)
            assert words[slot] > revision
            del words


@pytest.mark.parametrize("count", [ROWS, 1 << 20], ids=["on the loop", "on workers"])
def test_scribbles_on_an_index_and_a_mask_that_are_in_use(store, witness, count):
    """The request fails, or uses rows that exist. It reads and writes nothing beside them."""
    with raw_client(store) as raw:
        leaf, values = reserved(raw, "int64", 3 * count)
        values[:] = np.repeat([-1, 7, -1], count)
        middle = [["dict", [count], ["x"]], ["int64", [count], None, leaf[3], 8 * count, 0]]
        index, rows = reserved(raw, "int64", count)
        mask, flags = reserved(raw, "bool", count)
        rows[:], flags[:] = 0, False

        def scribble(chance):
            flags[:] = chance.random() < 0.5
            rows[:] = chance.choice([0, -1, count - 1, count, -count - 1, 2**62])

        statuses = []
        with meanwhile(scribble):
            while len(statuses) < 60 or not {OK, E_INDEX} <= set(statuses):
                for item in index, mask:
                    status, results = raw.attempt("derive", [middle], [["index", [item]]])
                    if status == OK:
                        ((hold, (_, result)),) = results
                        if result[1] != [0]:
                            assert (raw.array(result) == 7).all()
                            raw.send(0, "release", result[3])
                        raw.send(0, "release", hold)
                    statuses += status, raw.attempt("assign", middle, [item], [inline(7)], None)[0]
                    witness.check()
        assert set(statuses) == {OK, E_INDEX}
        np.testing.assert_array_equal(values, np.repeat([-1, 7, -1], count))


def send_descriptors(raw, *fds):
    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))
    raw.socket.sendmsg([frame(b"")], [rights])


def strays(stack, raw, folder):
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(os.path.join(folder, "listener"))
    listener.listen()
    datagrams, _ = map(stack.enter_context, socket.socketpair(type=socket.SOCK_DGRAM))
    stream, _ = map(stack.enter_context, socket.socketpair())
    raw.fds += [*os.pipe(), os.open(folder, os.O_RDONLY), os.memfd_create("stray")]
    files = dict(zip(["pipe", "folder", "memfd"], raw.fds[-3:], strict=True))
    sockets = {"own": raw.socket, "listener": listener, "datagrams": datagrams, "stream": stream}
    return files | {name: end.fileno() for name, end in sockets.items()}


@pytest.mark.parametrize("then", [None, (0, "fork"), (0, "lane"), (1, "save", 99, None)], ids=str)
@pytest.mark.parametrize(
    "kind", ["pipe", "folder", "memfd", "own", "listener", "datagrams", "stream"]
)
def test_a_stray_descriptor_keeps_nothing_alive(store, witness, folder, kind, then):
    with ExitStack() as stack:
        raw = stack.enter_context(Client(store.socket))
        raw.call("reserve", [MIB])
        raw.call("claim", "name", "")
        send_descriptors(raw, strays(stack, raw, folder)[kind])
        if then:
            raw.send(*then)
        witness.check()
    witness.await_being_alone()
    assert store.get_or_create("name", lambda: {"x": 1})["x"] == 1


@pytest.mark.parametrize("at_once", [1, 2, 200])
def test_a_flood_of_descriptors_is_not_kept(store, daemon, witness, at_once):
    before = descriptors_of(daemon)
    with Client(store.socket) as raw:
        raw.fds.append(os.memfd_create("stray"))
        for _ in range(2000 // at_once):
            send_descriptors(raw, *raw.fds * at_once)
            assert descriptors_of(daemon) <= before + 1 + 320 + 2
        assert raw.reply() == (E_PROTOCOL, "too many descriptors were sent")
        witness.check()


def test_descriptors_that_are_never_received_are_not_piled_up(store, witness):
    with Client(store.socket) as raw:
        (block,) = raw.call("reserve", [1])
        for _ in range(500):
            raw.send(1, "map", block)
        raw.send(1, "put", "done", "", [["dict", [], []]])
        wait_until(lambda: "done" in store)
        witness.check()
        statuses = [raw.reply()[0] for _ in range(500)]
        assert (len(raw.fds), set(statuses)) == (32, {OK, E_LIMIT})
        assert raw.reply()[0] == raw.attempt("map", block)[0] == OK


def wide_tree():
    """It takes about 1 MiB in a reply."""
    return {f"{number:01000}": np.zeros(0) for number in range(1000)}


@pytest.mark.plain_build
@pytest.mark.parametrize("kind", [Client, LaneClient])
def test_replies_that_are_never_read_are_not_piled_up(store, daemon, witness, kind):
    store.put("wide", wide_tree())
    before = heap_of(daemon)
    with kind(store.socket) as raw:
        request = 1, "get", "wide", False, 0, False
        if kind is Client:
            raw.socket.sendall(frame(msgpack.packb(request)) * 100)
        else:
            for _ in range(100):
                raw.send_by_lane(*request)
        wait_until(lambda: calls(store, "get"))
        for _ in range(200):
            witness.check()
        assert calls(store, "get") < 10
        assert heap_of(daemon) - before < 32 * MIB


@pytest.mark.plain_build
def test_nor_are_the_replies_of_calls_that_have_waited(store, daemon, witness):
    before = heap_of(daemon)
    with Client(store.socket) as raw:
        for _ in range(1000):
            raw.send(1, "get", "wide", False, 0, True)
        wait_until(lambda: store.stats()["waiting"] == 1000)
        store.put("wide", wide_tree())
        wait_until(lambda: not store.stats()["waiting"])
        assert heap_of(daemon) - before < 200 * MIB
        witness.check()
        assert {raw.reply()[0] for _ in range(1000)} == {OK, E_LIMIT}
