"""Drives the daemon with nothing but a socket and msgpack, as docs/protocol.md describes."""

import fcntl
import mmap
import os
import random
import re
import resource
import socket
import struct
from contextlib import ExitStack

import msgpack
import numpy as np
import pytest

from support import ROOT, used_becomes, wait_until

OK, E_KEY, E_INDEX, E_VALUE, E_TYPE = range(5)
E_LIMIT, E_PROTOCOL, E_CONFLICT = 7, 14, 16


def frame(body):
    return struct.pack(">I", len(body)) + body


class Client:
    def __init__(self, path, greet=True):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(30)
        self.socket.connect(path)
        self.fds, self.blocks, self.segments = [], {}, {}
        if greet:
            self.call("hello", 2)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close()
        for fd in self.fds:
            os.close(fd)

    def read(self, size):
        data = b""
        while len(data) < size:
            more, fds, _, _ = socket.recv_fds(self.socket, size - len(data), 1)
            if not more:
                raise EOFError
            data += more
            self.fds += fds
        return data

    def reply(self):
        while not (size := struct.unpack(">I", self.read(4))[0]):
            pass
        _, status, value, holds = msgpack.unpackb(self.read(size), unicode_errors="replace")
        self.blocks |= {hold[0]: hold[1:] for hold in holds if len(hold) > 1}
        return status, value

    def send(self, *request):
        self.socket.sendall(frame(msgpack.packb(request)))

    def attempt(self, *request):
        self.send(1, *request)
        return self.reply()

    def call(self, *request):
        status, value = self.attempt(*request)
        assert status == OK, value
        return value

    def array(self, leaf):
        dtype, shape, strides, block, offset, _ = leaf
        segment, size, start, _ = self.blocks[block]
        if segment not in self.segments:
            self.call("map", block)
            self.segments[segment] = mmap.mmap(self.fds[-1], size)
        strides = strides and [stride * np.dtype(dtype).itemsize for stride in strides]
        return np.ndarray(shape, dtype, self.segments[segment], start + offset, strides)

    def derive(self, sources, *steps):
        return [
            (hold, self.array(tree[1]).tolist())
            for hold, tree in self.call("derive", sources, steps)
        ]


def inline(values):
    array = np.asarray(values)
    return [array.dtype.name, array.shape, None, array.tobytes(), 0, 0]


def tree_of(leaf):
    return [["dict", leaf[1][:1], ["x"]], leaf]


@pytest.fixture
def raw(store):
    with Client(store.socket) as client:
        yield client
    client.segments.clear()


def test_a_commit_may_change_one_key(store, raw):
    (block,) = raw.call("reserve", [48])
    leaf = ["int64", [6], None, block, 0, 0]
    record, _, first, _, before, _ = raw.call("put", "numbers", "", tree_of(leaf))
    second = raw.call("commit", record, first, [leaf], ["next", "y"])
    assert raw.attempt("commit", record, first, None, ["x"])[0] == E_CONFLICT
    assert raw.attempt("commit", record, second, None, ["z"])[0] == E_KEY
    assert raw.attempt("commit", record, second, None, [])[0] == E_KEY
    assert raw.attempt("commit", record, second, [inline([1] * 6)], ["z"])[0] == E_VALUE
    assert raw.attempt("commit", record, second, None)[0] == E_TYPE
    raw.call("commit", record, second, None, ["x"])
    assert list(store["numbers"].keys(True, True)) == [("next", "y")]
    assert raw.call("derive", [before], [["clone"]])[0][1][0][2] == ["x"]


def test_a_source_may_be_the_first_one_shifted(raw):
    (block,) = raw.call("reserve", [256])
    raw.array(["int64", [32], None, block, 0, 0])[:] = range(32)
    first = tree_of(["int64", [2], [2], block, 0, 0])
    ((_, rows),) = raw.derive([first, [0, 8], [0, 232]], ["stack", 0])
    assert rows == [[0, 2], [1, 3], [29, 31]]
    for wrong in ([0, 240], [0, 4], [0, -8], [0], [0, 8, 8], [0, "x"]):
        assert raw.attempt("derive", [first, wrong], [["stack", 0]])[0] == E_PROTOCOL
    assert raw.attempt("derive", [[0, 8]], [])[0] == E_PROTOCOL


def test_an_offered_block_is_used_only_if_nothing_else_keeps_it(raw):
    source, named, spare, large = raw.call("reserve", [65536, 65536, 65536, 1 << 20])
    leaves = {
        block: ["int64", [8192], None, block, 0, 0] for block in (source, named, spare, large)
    }
    for block, leaf in leaves.items():
        raw.array(leaf)[:] = block
    raw.call("put", "named", "", tree_of(leaves[named]))
    request = "derive", [tree_of(leaves[source])] * 2, [["clone"]]
    results = [tree[1] for _, tree in raw.call(*request, [source, named, large, spare, spare])]
    assert [set(raw.array(leaf)) for leaf in results] == [{source}] * 2
    assert [raw.blocks[leaf[3]] == raw.blocks[spare] for leaf in results] == [True, False]
    assert [set(raw.array(leaves[block])) for block in (named, large)] == [{named}, {large}]
    assert raw.attempt(*request, [999])[0] == E_PROTOCOL


def test_index_mask_split_and_stack(store, raw):
    (block,) = raw.call("reserve", [48])
    leaf = ["int64", [6], None, block, 0, 0]
    raw.array(leaf)[:] = range(10, 16)
    source = raw.call("put", "numbers", "", tree_of(leaf))[4]
    assert store["numbers"]["x"].tolist() == [10, 11, 12, 13, 14, 15]

    def values(*steps):
        return [value for _, value in raw.derive([source], *steps)]

    assert values(["index", [inline([4, -1])]]) == [[14, 15]]
    assert values(["index", [inline([True, False] * 3)]]) == [[10, 12, 14]]
    assert values(["index", [["slice", 1, None, 2]]], ["index", [None, "...", inline([2])]]) == [
        [[15]]
    ]
    parts = raw.derive([source], ["split", 2, 0])
    assert [value for _, value in parts] == [[10, 11], [12, 13], [14, 15]]
    assert raw.derive([parts[2][0], parts[0][0]], ["stack", 1])[0][1] == [[14, 10], [15, 11]]
    assert values(["chunk", 2, 0], ["index", [0]], ["stack", 0]) == [[10, 13]]
    raw.call("assign", source, [inline([0])], tree_of(inline([7])), None)
    assert store["numbers"]["x"][0] == 7


def test_a_leaf_is_filled_with_a_bare_number(store, raw):
    td = store.put("x", {"x": np.zeros(3)}, [3])
    *_, (_, leaf) = raw.call("get", "x", False, 0, False)
    for number in (-(2**63), 2**53, -0.25):
        raw.call("assign", [leaf], [], [number], None)
        assert td["x"].tolist() == [number] * 3
    for misfit in (2**63, "7", None):
        assert raw.attempt("assign", [leaf], [], [misfit], None)[0] == E_PROTOCOL
    assert raw.attempt("assign", [leaf], [0], [1], None)[0] == E_TYPE
    assert raw.attempt("assign", [leaf], [], tree_of(inline([1, 2, 3])), None)[0] == E_TYPE
    assert td["x"].tolist() == [-0.25] * 3


def test_a_run_of_small_writes_does_not_hold_up_the_loop(store, raw):
    td = store.put("x", {"x": np.zeros(2**18)}, [2**18])
    *_, (_, leaf) = raw.call("get", "x", False, 0, False)
    requests = [(1, "assign", [leaf], [], [number], None) for number in range(40)]
    requests.append((2, "contains", "x"))
    raw.socket.sendall(b"".join(frame(msgpack.packb(request)) for request in requests))
    replies = [raw.reply() for _ in requests]
    assert 0 < replies.index((OK, True)) < 20  # the rest have gone to workers
    assert (td["x"] == 39).all()


def test_the_encoding_is_pinned(raw):
    raw.socket.sendall(bytes.fromhex("0000000c 93 07 a8 636f6e7461696e73 a0".replace(" ", "")))
    assert raw.read(9).hex() == "00000005" + "940700c290"


def test_every_operation_and_step_is_documented():
    manual = (ROOT / "docs/protocol.md").read_text()
    for table in ("proto/ops.h", "tensor/step.h"):
        names = re.findall(r"^    X\(\w+, (\w+),", (ROOT / table).read_text(), re.M)
        assert len(names) > 20
        assert [name for name in names if f"`{name}`" not in manual] == []


def test_segments_are_sealed(raw):
    raw.call("map", raw.call("reserve", [1])[0])
    assert fcntl.fcntl(raw.fds[0], fcntl.F_GET_SEALS) & fcntl.F_SEAL_GROW
    with pytest.raises(PermissionError):
        os.ftruncate(raw.fds[0], 0)


def test_another_version_is_refused_by_name(store):
    with Client(store.socket, greet=False) as raw:
        status, message = raw.attempt("hello", 1)
        assert (status, "protocol 1" in message) == (E_PROTOCOL, True)


@pytest.mark.parametrize(
    "layout",
    [
        ([33], None, 0),
        ([2], None, 248),
        ([2], [32], 0),
        ([2], [-1], 8),
        ([1], None, 4),
        ([2**62, 4], [0, 0], 0),
        ([1], None, -8),
    ],
)
def test_a_leaf_must_lie_in_its_block(raw, layout):
    shape, strides, offset = layout
    (block,) = raw.call("reserve", [256])
    assert raw.attempt("keep", [["int64", [32], None, block, 0, 0]])[0] == OK
    assert raw.attempt("keep", [["int64", shape, strides, block, offset, 0]])[0] in (
        E_PROTOCOL,
        E_LIMIT,
    )


@pytest.mark.parametrize(
    "bad",
    [
        struct.pack(">I", 2**24 + 1),
        frame(b"\xdd\xff\xff\xff\xff"),  # an array that claims four billion values
        frame(b"\x91" * 100 + b"\0"),
        frame(b"\x92\x01\xa4ping\0"),
        frame(b"\xc1"),
        frame(msgpack.packb([0, "release", 999])),
        frame(msgpack.packb([0, "lane"])),
    ],
)
def test_a_client_that_breaks_the_protocol_is_dismissed_but_keeps_its_holds(store, bad):
    with Client(store.socket) as raw:
        raw.call("reserve", [1000])
        raw.socket.sendall(bad)
        assert raw.reply()[0] in (E_PROTOCOL, E_LIMIT)
        with pytest.raises(EOFError):
            raw.reply()
        assert store.stats()["used_bytes"] == 1024
    used_becomes(store, 0)


def test_a_lane_that_could_shrink_is_refused(raw):
    fd = os.memfd_create("unsealed")
    raw.fds.append(fd)
    os.ftruncate(fd, 1 << 20)
    socket.send_fds(raw.socket, [frame(msgpack.packb([0, "lane"]))], [fd])
    assert "not a sealed memfd" in raw.reply()[1]


def test_a_client_that_never_reads_is_paused_and_harms_nobody(store, raw):
    request = frame(msgpack.packb([1, "stats"])) * 1000
    raw.socket.settimeout(1)
    with pytest.raises(TimeoutError):
        [raw.socket.sendall(request) for _ in range(10_000)]
    assert store.put("x", {"x": 1})["x"] == 1
    assert raw.reply()[0] == OK


def mutated(value, chance):
    oddities = [
        0,
        1,
        -1,
        2,
        33,
        2**31,
        2**56,
        2**63 - 1,
        -(2**63),
        2**64 - 1,
        None,
        True,
        "",
        "stack",
        b"\1",
        [],
        [0],
    ]
    if chance.random() < 0.02:
        return chance.choice(oddities)
    if not isinstance(value, (list, tuple)):
        return value
    return [mutated(item, chance) for item in value if chance.random() > 0.003]


def test_mutated_requests_get_answers(store, raw):
    (block,) = raw.call("reserve", [4096])
    leaf = ["int16", [4, 3], [3, 1], block, 0, 0]
    plain = [["dict", [4, 3], ["x", "y"]], leaf, leaf]
    lazy = [["stack", [4, 2, 3], 1], *plain, *plain]
    index = [["slice", 0, 3, 1], None, inline([1, 0]), "..."]
    steps = [
        ["index", index],
        ["index", [inline([[True] * 3] * 4)]],
        ["gather", 0, [inline([1])]],
        ["reshape", [2, -1]],
    ]
    steps += [
        ["expand", [2, 4, 3]],
        ["permute", [1, 0]],
        ["unflatten", 0, [2, 2]],
        ["tensor_split_at", [1], 0],
    ]
    steps += [
        ["chunk", 2, 0],
        ["split", 2, 0],
        ["cat", 0],
        ["stack", 1],
        ["flatten", 0, 1],
        ["contiguous"],
    ]
    chance = random.Random(0)
    statuses = set()
    for _ in range(6000):
        source = chance.choice([plain, lazy])
        operation, *arguments = chance.choice(
            [
                ["derive", [source, source], chance.sample(steps, 2)],
                ["assign", source, index[:1], [inline(1.5)], None],
            ]
        )
        statuses.add(raw.attempt(operation, *[mutated(each, chance) for each in arguments])[0])
    assert {OK, E_INDEX, E_LIMIT, E_PROTOCOL} <= statuses
    assert store.keys() == []


class LaneClient(Client):
    """Polls, and so needs no doorbells of its own."""

    RING = 32768

    def __init__(self, path):
        super().__init__(path)
        fd = os.memfd_create("lane", os.MFD_ALLOW_SEALING)
        self.fds.append(fd)
        os.ftruncate(fd, 66496)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self.lane = mmap.mmap(fd, 0)
        self.words = np.frombuffer(self.lane, np.uint64, 48)
        socket.send_fds(self.socket, [frame(msgpack.packb([0, "lane"]))], [fd])

    def ring(self):
        self.socket.sendall(frame(b""))

    def send_by_lane(self, *request):
        data, written = frame(msgpack.packb(request)), int(self.words[128 // 8])
        self.lane[384 + written : 384 + written + len(data)] = data
        self.words[128 // 8] += len(data)
        self.ring()

    def read_by_lane(self, size):
        data = b""
        while len(data) < size:
            read = int(self.words[320 // 8])
            wait_until(lambda read=read: self.words[256 // 8] > read)
            at = read % self.RING
            count = min(int(self.words[256 // 8]) - read, size - len(data), self.RING - at)
            data += self.lane[33152 + at : 33152 + at + count]
            self.words[320 // 8] += count
            for _ in range(50):  # far more than are needed, which must do no harm
                self.ring()
        return data


def test_the_lane_carries_replies_much_larger_than_itself(store):
    names = [f"{number:01000}" for number in range(2500)]
    for name in names:
        store.put(name, {})
    with LaneClient(store.socket) as raw:
        raw.send_by_lane(9, "names")
        (size,) = struct.unpack(">I", raw.read_by_lane(4))
        assert msgpack.unpackb(raw.read_by_lane(size)) == [9, OK, names, []]


def test_a_client_that_scribbles_on_its_lane_harms_only_itself(store):
    with LaneClient(store.socket) as raw:
        raw.words[128 // 8] = 2**62
        raw.ring()
        assert raw.reply()[0] == E_PROTOCOL
        assert store.keys() == []


def test_the_limit_of_connections(store):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 5000:
        pytest.skip("needs more descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(4095):
            stack.enter_context(Client(store.socket))
        status, message = stack.enter_context(Client(store.socket, greet=False)).reply()
        assert (status, "limit of 4096 connections" in message) == (E_LIMIT, True)
    wait_until(lambda: len(store.stats()["clients"]) == 1)


def test_the_daemon_takes_back_what_is_left_on_the_shelf(store):
    with LaneClient(store.socket) as client:
        client.send_by_lane(1, "reserve", [4096, 8192])
        (size,) = struct.unpack(">I", client.read_by_lane(4))
        kept, left = msgpack.unpackb(client.read_by_lane(size))[2]
        shelf = np.frombuffer(client.lane, np.uint64, 72, 65920)
        shelf[0], shelf[8], shelf[71] = 1, left, 2**40  # the last is no hold
        client.send_by_lane(0, "shelved")
        wait_until(lambda: not shelf.any())
        assert store.stats()["used_bytes"] == 4096
        client.send_by_lane(0, "release", kept)
        used_becomes(store, 0)
