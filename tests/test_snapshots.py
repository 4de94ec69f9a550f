"""store.save and store.load with .tensord files."""

import copy
import ctypes
import math
import os
import random
import re
import resource
import signal
import socket
import struct
from contextlib import contextmanager, suppress
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch

import arbitrary
import tensord
from support import (
    MIB,
    PATIENCE,
    ROOT,
    freeze,
    in_a_loop,
    output_of,
    python,
    used_becomes,
    wait_until,
)
from tensord._replay import REMOVERS, SAMPLERS
from test_protocol import OK, Client, frame

DATA = ROOT / "tests/data"
DTYPES = [
    getattr(torch, name)
    for name in re.findall(r'X\(\w+, "(\w+)"', (ROOT / "tensor/tensord_types.h").read_text())
]
KEYS = ["x", "X", "a.b", "a/b", "..", " ", "é", "e\u0301", "数", "🙂", "\n\t\x1b", '"', "k" * 1024]
KINDS = ["tensordict", "queue", "replay"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved é.tensord"


def contents(td):
    """All that a TensorDict says, in a form for `==`."""
    if isinstance(td, tensord.LazyStackedTensorDict):
        return td.stack_dim, tuple(td.batch_size), [contents(member) for member in td.tensordicts]
    if isinstance(td, tensord.TensorDict):
        return tuple(td.batch_size), [(key, contents(entry)) for key, entry in td.items()]
    if isinstance(td, torch.Tensor):
        flat = torch.empty(td.numel(), dtype=td.dtype)
        flat.view(td.shape).copy_(td)
        data = flat.view(torch.uint8).numpy().tobytes() if td.numel() else b""
    else:
        data = td.tobytes()
    return isinstance(td, tensord.UnbatchedTensor), str(td.dtype), tuple(td.shape), data


def reloaded(store, data, path, **options):
    store.save(data, path)
    return store.load("loaded", path, **options)


# TensorDicts


def random_leaf(rng, batch):
    dtype = rng.choice(DTYPES)
    is_unbatched = rng.random() < 0.15
    shape = [*([] if is_unbatched else batch), *arbitrary.sizes(rng, 0, 2)]
    shape += [0] * (rng.random() < 0.1)
    noise = [rng.randrange(2 if dtype == torch.bool else 256) for _ in range(math.prod(shape) * 16)]
    leaf = torch.tensor(noise + [0] * 16, dtype=torch.uint8).view(dtype)
    leaf = leaf[: math.prod(shape)].reshape(shape)
    return tensord.UnbatchedTensor(leaf) if is_unbatched else leaf


def random_tree(store, rng, batch, depth=0):
    if batch and depth < 2 and rng.random() < 0.2:
        dim = rng.randrange(len(batch))
        rest = batch[:dim] + batch[dim + 1 :]
        members = [random_tree(store, rng, rest, 2) for _ in range(batch[dim])]
        return tensord.lazy_stack(members, dim)
    td = store.tensordict({}, batch)
    for key in rng.sample(KEYS, rng.randint(not depth, 4)):
        if depth < 2 and rng.random() < 0.3:
            td.set(key, random_tree(store, rng, batch + arbitrary.sizes(rng, 0, 1), depth + 1))
        else:
            td.set(key, random_leaf(rng, batch))
    return td


def test_any_tensordict_or_view_comes_back(torch_store, path):
    seen = set()
    for seed in range(200):
        rng = random.Random(seed)
        td = random_tree(torch_store, rng, arbitrary.sizes(rng))
        for _ in range(rng.randint(0, 3)):
            batch = list(td.batch_size)
            call = arbitrary.Call("__getitem__", arbitrary.index(rng, batch, arrays=False))
            with suppress(tensord.Error):
                td = rng.choice([call, arbitrary.shape_call(rng, batch)])(td)
        expected = contents(td)
        assert contents(reloaded(torch_store, td, path)) == expected, seed
        assert contents(torch_store.load(None, path)) == expected, seed
        seen |= set(re.findall(r"'(torch\.\w+)'", repr(expected)))
    assert seen == set(map(str, DTYPES))


VIEWS = {
    "whole": lambda td: td,
    "rows": lambda td: td[3:-2],
    "strided": lambda td: td[1::3, ::2],
    "permuted": lambda td: td.permute(1, 0),
    "permuted with gaps": lambda td: td[:, 1:].permute(1, 0),
    "long rows with gaps": lambda td: td.view(2, -1)[:, 7:],
    "expanded": lambda td: td[:1].expand(3, -1),
    "expanded with gaps": lambda td: td[::2].expand(2, -1, -1),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_that_span_chunks(store, path, view):
    numbers = np.arange(1002 * 331 * 3).reshape(1002, 331, 3)
    leaves = {"bytes": numbers.astype(np.uint8), "wide": numbers * 1j, "last": numbers[..., 0]}
    td = view(store.tensordict(leaves, [1002, 331]))
    assert contents(reloaded(store, td, path)) == contents(td)


def test_leaves_that_overlap_are_saved_once_and_still_do(store, path):
    frames = store.tensordict({"all": np.arange(MIB // 8)})["all"]
    td = store.tensordict({})
    td.update({"bytes": frames.view(np.uint8)[3:99], "obs": frames[1:-1], "next": frames[2:]})
    loaded = reloaded(store, td, path)
    assert contents(loaded) == contents(td)
    assert path.stat().st_size < 1.1 * MIB
    loaded["obs"][1] = -1
    assert loaded["next"][0] == -1


def test_a_lazy_stack_of_rows_takes_no_more_room_than_it_did(store, path):
    td = store.tensordict({"x": np.arange(5000), "y": np.arange(5000.0)}, [5000])
    before = store.stats()["used_bytes"]
    loaded = reloaded(store, tensord.lazy_stack(td.unbind(0), 0), path)
    assert contents(loaded.contiguous()) == contents(td)
    used_becomes(store, 2 * before)


def test_more_leaves_than_are_reserved_at_once(store, path):
    td = store.tensordict({f"leaf{n}": np.full(n % 50, n) for n in range(9000)})
    assert contents(reloaded(store, td, path)) == contents(td)


def test_what_is_loaded_is_its_own_and_writable(store, path):
    td = store.put("data", {"x": np.arange(4)}, [4])
    loaded = reloaded(store, store.get("data", readonly=True), path)
    loaded[0] = {"x": 9}
    assert td["x"][0] == 0
    assert store["loaded"]["x"][0] == 9


def test_a_tag_stays_unless_the_data_is_changed(store, path):
    def tagged():
        return store.get_or_create("loaded", lambda: {"x": np.zeros(2)}, tag="v2")["x"].tolist()

    store.get_or_create("data", lambda: {"x": np.ones(2), "y": np.ones(2)}, tag="v2")
    reloaded(store, "data", path)
    assert tagged() == [1, 1]
    store.load("loaded", path, keys=["x"])
    assert tagged() == [0, 0]


def test_keys_and_batch_size(store, path):
    data = {"big": np.zeros((4, MIB)), "in": {"a": np.ones((4, 2)), "b": np.zeros(4)}}
    store.save(store.tensordict(data, [4]), path)
    loaded = store.load("loaded", path, keys=[("in", "a")], batch_size=[4, 2], device="cpu")
    assert contents(loaded) == contents(store.tensordict({"in": {"a": np.ones((4, 2))}}, [4, 2]))
    wait_until(lambda: store.stats()["used_bytes"] < MIB)
    with pytest.raises(KeyError, match="absent"):
        store.load("loaded", path, keys=["absent"])
    with pytest.raises(tensord.Error, match=r"saved é.*big"):
        store.load("loaded", path, batch_size=5)
    assert list(store["loaded"].keys()) == ["in"]


@pytest.mark.parametrize("options", [{"keys": ["x"]}, {"batch_size": 1}])
def test_only_a_tensordict_takes_keys_or_a_batch_size(store, options):
    with pytest.raises(ValueError, match="only a TensorDict"):
        store.load("loaded", DATA / "queue-v1.tensord", **options)
    assert not store.keys()


@pytest.mark.parametrize("data", [{"x": np.ones(3)}, {"x": np.ones(0)}])
def test_a_gpu_that_is_not_there_is_an_error_that_says_what_to_pass(store, path, data):
    store.save(store.tensordict(data), path)
    file = File(path)
    for extent in file.frames[1][0]:
        extent[2] = 63
    file.frames[1][2] = 63
    file.write(path)
    with pytest.raises(RuntimeError, match='device="cpu"'):
        store.load("loaded", path)
    assert store.load("loaded", path, device="cpu")["x"].tolist() == data["x"].tolist()


# Queues


def test_a_queue_keeps_its_items_options_and_finished_producers(store, path):
    queue = store.queue("queue", maxsize=3, producers=2)
    for number in range(3):
        queue.put({"x": np.full(number, number), str(number): np.ones(number)}, [number])
    queue.finish()
    loaded = reloaded(store, "queue", path)
    with pytest.raises(tensord.Timeout):
        loaded.put({}, timeout=0)
    loaded.finish()
    assert [contents(item) for item in loaded] == [contents(queue.get()) for _ in range(3)]


def test_every_subscriber_gets_what_the_slowest_had_not(store, path):
    queue = store.queue("queue", subscribers=2)
    for number in range(3):
        queue.put({"x": np.array(number)})
    queue.finish()
    slowest = store["queue"]
    queue.get(), queue.get(), slowest.get()
    reloaded(store, queue, path)
    ends = [store["loaded"], store["loaded"]]
    assert [[int(item["x"]) for item in end] for end in ends] == [[1, 2], [1, 2]]


def test_a_queue_whose_keys_fill_more_than_a_message(store, path):
    keys = [f"{number:01000}" for number in range(500)]
    queue = store.queue("queue", maxsize=40)
    for number in range(40):
        queue.put(dict.fromkeys(keys, np.array(number)))
    loaded = reloaded(store, queue, path)
    assert [int(loaded.get()[keys[-1]]) for _ in range(40)] == list(range(40))


# Replay buffers


def step(number):
    return {
        "obs": np.arange(number, number + 3, dtype=np.int16)[:, None].repeat(5, 1),
        "next_obs": np.arange(number + 1, number + 4, dtype=np.int16)[:, None].repeat(5, 1),
        "action": {"id": np.array(number), "none": np.zeros(0)},
        "reward": np.array(number / 4, np.float32),
        "terminated": np.array(number % 7 == 6),
    }


FRAMES = {"frame_stack": {"obs": 3}, "next_keys": {"next_obs": "obs"}, "n_step": 3, "gamma": 0.5}


def add_steps(buffer, numbers):
    for number in numbers:
        buffer.add(step(number), priority=1 + number * 5 % 11)


def rows_of(buffer):
    rows = buffer.rows()
    return contents(rows), rows.ids.tolist(), rows.priorities.tolist(), rows.previous.tolist()


def drawn(buffer, **options):
    batch = buffer.sample(3, **options)
    return contents(batch), batch.ids.tolist(), np.asarray(getattr(batch, "weights", 0)).tolist()


@pytest.mark.parametrize("extra", [{}, FRAMES, {"max_samples": 2}], ids=["", "frames", "most"])
@pytest.mark.parametrize("remover", REMOVERS)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_buffer_goes_on_as_the_original_does(store, path, sampler, remover, extra):
    buffer = store.replay_buffer("buffer", 50, sampler=sampler, remover=remover, **extra)
    add_steps(buffer, range(83))
    buffer.update_priorities(buffer.sample(9).ids, np.linspace(0, 20, 9))
    loaded = reloaded(store, buffer, path)
    assert loaded.settings == buffer.settings
    for key in ("length", "added", "sampled", "stale_updates"):
        assert loaded.stats()[key] == buffer.stats()[key]
    assert rows_of(loaded) == rows_of(buffer)
    assert [drawn(loaded) for _ in range(12)] == [drawn(buffer) for _ in range(12)]
    if sampler in SAMPLERS[:2] and "max_samples" not in extra:
        assert drawn(loaded, length=3, pad=True) == drawn(buffer, length=3, pad=True)
    buffer.end_episode()
    for each in (buffer, loaded):
        add_steps(each, range(83, 150))
        each.add(step(150))
    assert rows_of(loaded) == rows_of(buffer)


def test_a_buffer_that_was_emptied_has_a_small_file_and_draws_the_same(store, path):
    buffer = store.replay_buffer("buffer", 10_000, sampler="prioritized")
    buffer.extend({"x": np.zeros((10_000, 10))})
    buffer.empty()
    assert len(reloaded(store, buffer, path)) == 0
    assert path.stat().st_size < 10_000
    buffer.extend({"x": np.ones((50, 10))}, priority=np.arange(50))
    assert drawn(reloaded(store, buffer, path)) == drawn(buffer)


def test_a_buffer_without_rows(store, path):
    buffer = store.replay_buffer("buffer", 9, min_size=2, samples_per_insert=3, lead=4, **FRAMES)
    for _ in ("not sized", "emptied"):
        loaded = reloaded(store, buffer, path)
        assert [loaded.stats()[key] for key in ("min_size", "samples_per_insert", "lead")] == [
            2,
            3,
            4,
        ]
        for each in (buffer, loaded):
            add_steps(each, range(3))
        assert rows_of(loaded) == rows_of(buffer)
        buffer.end_episode()
        buffer.empty()


# Saving beside other work


def test_no_save_has_half_of_a_write(store, path):
    td = store.put("data", {"a": np.zeros(MIB // 2), "b": np.zeros(MIB // 2)}, [MIB // 2])
    seen = set()

    def saw_another():
        loaded = reloaded(store, "data", path)
        assert loaded["a"].min() == loaded["a"].max() == loaded["b"].min() == loaded["b"].max()
        seen.add(loaded["a"][0])
        return len(seen) == 6

    with in_a_loop(lambda number: td.__setitem__((), number)):
        wait_until(saw_another)


def test_no_save_has_a_torn_or_missing_row(store, path):
    buffer = store.replay_buffer("buffer", 500, frame_stack={"obs": 2})

    def add(number):
        buffer.add({"obs": np.repeat([number, number + 1], 500), "x": np.full(500, number)}, number)

    def saw_enough():
        rows = reloaded(store, buffer, path).rows()
        assert (np.diff(rows.ids) == 1).all()
        assert (rows.priorities == rows.ids).all()
        assert (rows["x"] == rows.ids[:, None]).all()
        assert (rows["obs"] == rows.ids[:, None] + np.repeat([0, 1], 500)).all()
        saves.append(len(rows))
        return saves.count(500) == 6

    saves = []
    add(0)
    with in_a_loop(add):
        wait_until(saw_enough)


def send_after_a_save(client, record, file, *requests):
    """In one write, so that the daemon has them all before it can see the save end."""
    calls = [(1, "save", record, None), *((at, *call) for at, call in enumerate(requests, 2))]
    message = frame(b"") + b"".join(frame(msgpack.packb(call)) for call in calls)
    socket.send_fds(client.socket, [message], [file.fileno()])


def test_a_reader_passes_a_writer_that_waits_for_a_save(store, path):
    store.put("data", {"x": np.arange(4)}, [4])
    with Client(store.socket) as client, path.open("wb") as file:
        record, _, _, _, tree, _ = client.call("get", "data", False, 0, False)
        nines = [["dict", [4], ["x"]], ["int64", [4], None, np.full(4, 9).tobytes(), 0, 0]]
        write, read = ("assign", tree, [], nines, record), ("derive", [tree], [["clone"]])
        send_after_a_save(client, record, file, write, read)
        (_, clones), (saved, _), (written, _) = client.reply(), client.reply(), client.reply()
        assert client.array(clones[0][1][1]).tolist() == [0, 1, 2, 3]
        client.segments.clear()
    assert saved == written == OK
    assert store["data"]["x"].tolist() == [9] * 4
    assert store.load(None, path)["x"].tolist() == [0, 1, 2, 3]


def test_a_consumer_cannot_write_to_what_is_being_saved(store, path):
    queue, items = store.queue("queue"), [store.tensordict({"x": np.ones(2)}) for _ in range(2)]
    for item in items:
        queue.put(item)  # which passes its memory on
    with Client(store.socket) as client, path.open("wb") as file:
        record = client.call("get", "queue", False, 0, False)[0]
        pop = "pop", client.call("join", record)
        before = client.call(*pop)
        send_after_a_save(client, record, file, pop)
        (_, during), (saved, _) = client.reply(), client.reply()
        for _, _, tree in (before, during):
            client.array(tree[1])[:] += 1
        assert client.array(during[2][1]).tolist() == [2, 2]
        client.segments.clear()
    assert saved == OK
    assert [item["x"][0] for item in items] == [2, 1]
    assert store.load(None, path).get()["x"].tolist() == [1, 1]


def test_in_a_full_store_writers_wait_for_a_save_and_no_row_goes_early(path):
    row = {"x": np.zeros(MIB // 16, np.uint8)}
    with tensord.launch(memory="10MiB") as store:
        buffer = store.replay_buffer("buffer", 128)

        def saved_often():
            store.save(buffer, path)
            counts.append(buffer.stats()["added"])
            return sum(count > 128 for count in counts) > 5 and counts[-1] > 1000

        counts = []
        with in_a_loop(lambda _: buffer.add(row)):
            wait_until(saved_often)
        assert (len(buffer), buffer.stats()["evicted_early"]) == (128, 0)


# Failing to save


def open_files(pid, folder):
    targets = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            targets.append(os.readlink(link))
    return [target for target in targets if target.startswith(f"{folder}/")]


def assert_old_file_is_alone(path):
    assert os.listdir(path.parent) == [path.name]
    with tensord.launch() as other:
        assert other.load(None, path)["old"] == 1


@pytest.mark.parametrize("victim", ["saver", "daemon"])
def test_a_kill_leaves_the_old_file(store, daemon, path, victim):
    store.save(store.tensordict({"old": np.array(1)}), path)
    code = """
        store = tensord.connect(sys.argv[1])
        td = store.put("new", {"x": np.ones(1 << 21)})
        print("ready")
        input()
        try:
            store.save(td, sys.argv[2])
        except tensord.Disconnected:
            print("disconnected")
    """
    with python(code, store.socket, path) as saver:
        assert saver.stdout.readline() == "ready\n"
        freeze(daemon)
        print(file=saver.stdin, flush=True)
        wait_until(lambda: open_files(saver.pid, path.parent))
        (saver if victim == "saver" else daemon).kill()
        assert saver.stdout.read() == ("" if victim == "saver" else "disconnected\n")
    if victim == "saver":
        daemon.send_signal(signal.SIGCONT)
        wait_until(lambda: len(store.stats()["clients"]) == 1)
        wait_until(lambda: not open_files(daemon.pid, path.parent))
    else:
        daemon.wait(PATIENCE)
    assert_old_file_is_alone(path)


@pytest.mark.parametrize("room", [0, MIB, 4096 + 4 * MIB], ids=["none", "some", "for no index"])
def test_a_full_disk_leaves_the_old_file(store, daemon, path, room):
    store.save(store.tensordict({"old": np.array(1)}), path)
    td = store.put("new", {"x": np.zeros(4 * MIB, np.uint8)}, [4 * MIB])
    usual = resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (room, usual[1]))
    with pytest.raises(OSError, match=r"saved é.*too large"):
        store.save(td, path)
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, usual)
    td[()] = 1
    assert td["x"].all()
    assert_old_file_is_alone(path)


def test_a_link_is_followed_and_permissions_stay(store, path):
    link = path.with_name("link.tensord")
    link.symlink_to(link.name)
    with pytest.raises(ValueError, match="circle"):
        store.save(store.tensordict({}), link)
    link.unlink()
    link.symlink_to(path.name)
    for number in range(2):
        store.save(store.tensordict({"x": np.array(number)}), link)
        assert link.is_symlink()
        assert store.load(None, path)["x"] == number
        assert not number or path.stat().st_mode & 0o777 == 0o640
        path.chmod(0o640)


def test_paths_that_are_no_files(store, path):
    td = store.put("data", {})
    with pytest.raises(OSError, match="absent"):
        store.save(td, path.parent / "absent/x.tensord")
    with pytest.raises(OSError, match="saved é"):
        store.load("data", path)
    os.mkfifo(path)
    with pytest.raises(ValueError, match="regular file"):
        store.save(td, path)
    with pytest.raises(ValueError, match="regular file"):
        store.load("data", path)


# The format, read with nothing but docs/snapshots.md

XXHASH = ctypes.CDLL("libxxhash.so.0")
XXHASH.XXH3_64bits.restype = ctypes.c_uint64
HEADER = struct.Struct("<12sIQQQ")
CHUNK = 512 << 10


def xxh3(data):
    return XXHASH.XXH3_64bits(bytes(data), ctypes.c_size_t(len(data)))


def hashes_of(data):
    starts = range(0, len(data), CHUNK)
    return b"".join(struct.pack("<Q", xxh3(data[at : at + CHUNK])) for at in starts)


class File:
    def __init__(self, path):
        whole = path.read_bytes()
        self.magic, self.version, size, _, _ = HEADER.unpack_from(whole)
        self.data = bytearray(whole[4096 : 4096 + size])
        rest = whole[4096 + size + len(hashes_of(self.data)) :]
        self.frames = []
        while rest:
            end = 4 + int.from_bytes(rest[:4])
            self.frames.append(msgpack.unpackb(rest[4:end]))
            rest = rest[end:]
        state = self.frames[0][4]
        self.frames[0][4] = msgpack.unpackb(state[4:]) if state else None

    def write(self, path):
        frames = copy.deepcopy(self.frames)
        with suppress(TypeError, IndexError):
            frames[0][4] = b"" if frames[0][4] is None else frame(msgpack.packb(frames[0][4]))
        index = hashes_of(self.data) + b"".join(frame(msgpack.packb(each)) for each in frames)
        header = HEADER.pack(self.magic, self.version, len(self.data), len(index), xxh3(index))
        path.write_bytes(header.ljust(4096, b"\0") + self.data + index)

    def extent(self, frame_number, number):
        before = [extent for each in self.frames[:frame_number] for extent in each[0]]
        before += self.frames[frame_number][0][: number - 1]
        return memoryview(self.data)[sum(-(-size // 64) * 64 for size, _, _ in before) :]

    def leaves(self, frame_number):
        """Of a tree without nesting."""
        (_, _, keys, _), *nodes = self.frames[frame_number][1]
        return {
            key: np.ndarray(shape, dtype, self.extent(frame_number, number), offset)
            for key, (dtype, shape, _, number, offset, _) in zip(keys, nodes, strict=True)
            if number
        }


def version_1(store, kind):
    """What the files in tests/data were saved from. They must never be written again."""
    if kind == "queue":
        queue = store.queue(kind, maxsize=2, producers=2)
        for number in (1, 2):
            queue.put({"x": np.full(number, number)}, [number])
        queue.finish()
        return queue
    if kind == "replay":
        buffer = store.replay_buffer(kind, 6, sampler="prioritized", seed=1, min_size=2, **FRAMES)
        add_steps(buffer, range(9))
        buffer.sample(2)
        return buffer
    rows = store.tensordict({"x": np.arange(6, dtype=np.int16).reshape(3, 2)}, [3, 2])
    members = [store.tensordict({key: np.float32(0.5)}) for key in "ab"]
    data = {
        "in": {"é.x": np.array([True, False]), "empty": np.zeros((2, 0), np.complex64)},
        "scale": tensord.UnbatchedTensor(np.arange(3.0)),
    }
    td = store.get_or_create(kind, lambda: store.tensordict(data, [2]), tag="v1")
    td.update({"turned": rows.permute(1, 0), "lazy": tensord.lazy_stack(members, 0)})
    return td


def everything_in(data):
    if isinstance(data, tensord.Queue):
        return [contents(data.get()) for _ in range(data.qsize())]
    return rows_of(data) if isinstance(data, tensord.ReplayBuffer) else contents(data)


@pytest.mark.parametrize("kind", KINDS)
def test_version_1_files_open(store, kind):
    original, loaded = version_1(store, kind), store.load("loaded", DATA / f"{kind}-v1.tensord")
    assert everything_in(loaded) == everything_in(original)
    if kind == "tensordict":
        assert loaded["turned", "x"].tolist() == [[0, 2, 4], [1, 3, 5]]
        assert "scale" in store.get_or_create("loaded", dict, tag="v1")
    elif kind == "queue":
        loaded.finish()
        assert list(loaded) == []
    else:
        assert loaded.rows()["action", "id"].tolist() == [3, 4, 5, 6, 7, 8]
        assert loaded.settings == original.settings
        assert drawn(loaded) == drawn(original)


@pytest.mark.parametrize("kind", KINDS)
def test_another_writer_gives_the_same_bytes(store, path, kind):
    store.save(version_1(store, kind), path)
    saved = path.read_bytes()
    File(path).write(path)
    assert path.read_bytes() == saved


def test_another_reader_finds_a_buffers_rows():
    file = File(DATA / "replay-v1.tensord")
    columns, layout = file.leaves(2), file.frames[0][4][9]
    (group, width, depth, first), (_, row_width, _, offset) = layout[0], layout[2]
    for row, number in enumerate(columns["id"][:, 0]):
        start = columns["cell"][row, 0] * row_width + offset
        assert np.frombuffer(file.extent(0, 1), np.int64, 1, start) == number
        cells = columns["frames"][row, first : first + depth]
        obs = [np.frombuffer(file.extent(0, 1 + group), np.int16, 5, at * width) for at in cells]
        assert np.array_equal(obs, step(number)["obs"])
    assert len(columns["id"]) == 6


# Damage


@contextmanager
def left_as_it_was(store):
    store.put("kept", {"x": np.arange(3)})
    used = store.stats()["used_bytes"]
    yield
    assert store.keys() == ["kept"]
    assert store["kept"]["x"].tolist() == [0, 1, 2]
    used_becomes(store, used)


@pytest.mark.parametrize("kind", KINDS)
def test_every_cut_and_every_flipped_byte(store, path, kind):
    whole = (DATA / f"{kind}-v1.tensord").read_bytes()
    path.write_bytes(whole)
    expected = everything_in(store.load(None, path))
    used_becomes(store, 0)

    def assert_refused():
        with pytest.raises(tensord.BadFile, match="saved é"):
            store.load("kept", path)

    with left_as_it_was(store), path.open("r+b", buffering=0) as file:
        for at, byte in enumerate(whole):
            os.pwrite(file.fileno(), bytes([byte ^ 1 << at % 8]), at)
            if not HEADER.size <= at < 4096:
                assert_refused()
                os.pwrite(file.fileno(), bytes([byte]), at)
        assert everything_in(store.load(None, path)) == expected  # with all of its padding changed
        for length in [len(whole) + 1, *reversed(range(len(whole)))]:
            file.truncate(length)
            assert_refused()


def test_damage_far_into_a_large_file(store, path):
    store.save(store.tensordict({"a": np.zeros(3 * MIB), "b": np.zeros(MIB)}), path)
    used_becomes(store, 0)
    with path.open("r+b") as file:
        file.seek(20 * MIB)
        file.write(b"\1")
    with left_as_it_was(store):
        with pytest.raises(tensord.BadFile, match="between bytes"):
            store.load("kept", path)
        assert not store.load(None, path, keys=["b"])["b"].any()


def test_a_later_version_is_named(store, path):
    file = File(DATA / "queue-v1.tensord")
    file.version = 2
    file.write(path)
    with pytest.raises(tensord.BadFile, match="version 2"):
        store.load("loaded", path)


def test_rows_that_another_release_laid_out_are_not_misread(store, path):
    file = File(DATA / "replay-v1.tensord")
    file.frames[0][4][9][2][3] += 8
    file.write(path)
    with pytest.raises(tensord.BadFile, match="laid out"):
        store.load("loaded", path)


def test_a_buffer_needs_no_particular_number_of_spare_cells(store, path):
    file = File(DATA / "replay-v1.tensord")
    file.frames[0][4][0][0] = 1000
    file.write(path)
    loaded = store.load("loaded", path)
    add_steps(loaded, range(9, 1200))
    assert loaded.rows()["action", "id"].tolist() == list(range(200, 1200))


def spoil(items):
    """Changes each value of nested lists in each of several ways, and yields after each."""
    for at, value in enumerate(list(items)):
        if isinstance(value, list):
            yield from spoil(value)
            others = [None, [], value + value[-1:], value[1:]]
        elif isinstance(value, int | float):
            others = [None, 0, -1, value + 1, value * 4096, 2**63 - 1, math.nan]
        else:
            others = [7, "", "\0", "dict", "complex128", b"\0" * 64]
        for other in others:
            items[at] = 0 if isinstance(other, int) and other >= 2**64 else other
            yield
        items[at] = value


def spoil_columns(file):
    for column in file.leaves(2).values():
        for at in range(column.size):
            value = column.flat[at]
            for other in (0, 1, 9, 10**6, -1):
                column.flat[at] = np.array(other).astype(column.dtype)
                yield
            column.flat[at] = value


def use(data):
    if isinstance(data, tensord.ReplayBuffer):
        data.set_limits(min_size=None, samples_per_insert=None)
        data.rows(), data.sample(4, timeout=0)
        add_steps(data, range(8))
        data.empty()
    elif isinstance(data, tensord.Queue):
        for _ in range(data.qsize()):
            data.get().clone()
    else:
        data.clone()


@pytest.mark.parametrize("kind", [*KINDS, "columns"])
def test_a_malformed_file_with_good_hashes_harms_nothing(store, path, kind):
    file = File(DATA / f"{kind.replace('columns', 'replay')}-v1.tensord")
    refusals = []

    def attempt():
        try:
            data = store.load(None, path)
        except tensord.Error as error:
            refusals.append(str(error))
            return
        with suppress(tensord.Error):
            use(data)

    with left_as_it_was(store):
        for _ in spoil_columns(file) if kind == "columns" else spoil(file.frames):
            file.write(path)
            attempt()
    assert len(refusals) > 100
    assert all("saved é" in refusal for refusal in refusals)


# Memory


@pytest.mark.plain_build
@pytest.mark.parametrize("kind", ["tensordict", "replay"])
def test_loading_needs_the_data_once(store, path, kind):
    rows = store.zeros({"x": np.zeros(MIB // 16, np.uint8)}, [1024])
    if kind == "replay":
        store.replay_buffer("data", 1024).extend(rows)
    store.save(rows if kind == "tensordict" else "data", path)
    code = r"""
        import re
        def peak(pid):
            return int(re.search(r"VmHWM:\s+(\d+)", open(f"/proc/{pid}/status").read())[1]) >> 10
        store = tensord.launch(memory="70MiB")
        before = peak("self")
        print(len(store.load("data", sys.argv[1])), peak("self") - before, peak(store.pid))
    """
    length, client, daemon = map(int, output_of(code, path).split())
    assert length == 1024
    assert max(client, daemon) < 96


def test_a_full_store_refuses_cleanly(store, path):
    store.save(store.tensordict({str(n): np.zeros(MIB, np.uint8) for n in range(9)}), path)
    with tensord.launch(memory="8MiB") as small, left_as_it_was(small):
        with pytest.raises(tensord.StoreFull, match="saved é"):
            small.load("kept", path)
        assert small.load(None, path, keys=["3"])["3"].size == MIB
