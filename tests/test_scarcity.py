"""Where memory or addresses run out before the budget does, the answer is still StoreFull."""

import os
import re
import resource
import signal
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import tensord
from confinement import memory_cgroup, segment_bytes, status_bytes
from support import (
    MIB,
    Footprint,
    assert_clean_exit,
    output_of,
    python,
    start_daemon,
    wait_until,
    wait_until_asleep,
)

pytestmark = pytest.mark.plain_build

ROOM = 256 * MIB
OLD = np.arange(100_000)
KEYS = {f"{number:0200}": np.zeros(0) for number in range(100)}  # and no data


@contextmanager
def cramped_store(folder, limit):
    """It has old data, and its daemon has far less room than its budget says."""
    with ExitStack() as stack:
        if limit == "cgroup":
            under = stack.enter_context(memory_cgroup(ROOM)).under
        else:
            under = ["prlimit", f"--as={2 * ROOM}" if limit == "addresses" else f"--data={ROOM}"]
        daemon = start_daemon(f"{folder}/s", "--memory", "64GiB", "--threads", "2", under=under)
        stack.callback(assert_clean_exit, daemon)
        with tensord.connect(daemon.socket) as store:
            store.put("old", {"x": OLD}, [len(OLD)])
            yield store
        assert daemon.poll() is None


def assert_old_data_reads(store):
    with tensord.connect(store.socket) as newcomer:
        assert np.array_equal(newcomer["old"]["x"], OLD)


def pile_up_data(store, pile):
    for number in range(1000):
        store[f"new{number}"] = store.zeros({"x": np.uint8(0)}, [5 * MIB])


def pile_up_names(store, pile):
    for number in range(100_000):
        store.put(f"new{number}", KEYS)


def pile_up_items(store, pile):
    queue = store.queue("new", maxsize=1 << 40)
    for _ in range(100_000):
        queue.put(KEYS)


def pile_up_results(store, pile):
    source = store.tensordict({key: np.zeros((1, 0)) for key in KEYS}, [1])
    rows = np.zeros(4, int)[::2]  # strided, so that the daemon gathers
    pile.extend(source[rows] for _ in range(200_000))


def pile_up_buffers(store, pile):
    """Sized first and filled afterwards, when it is too late to refuse."""
    try:
        for number in range(1000):
            pile.append(store.replay_buffer(f"new{number}", 200_000, {"x": True}, "prioritized"))
            pile.append(pile[-1].writer())
    finally:
        for writer in pile[1::2]:
            writer.extend({"x": np.ones(200_000, bool)})
        assert all(len(buffer) == 200_000 for buffer in pile[:-1:2])


PILES = [pile_up_data, pile_up_names, pile_up_items, pile_up_results, pile_up_buffers]


@pytest.mark.parametrize(
    ("limit", "pile_up"),
    [(limit, pile_up) for limit in ("cgroup", "addresses") for pile_up in PILES]
    + [("heap", pile_up_names)],
)
def test_the_daemon_refuses_what_piles_up_and_recovers(folder, limit, pile_up):
    with cramped_store(folder, limit) as store:
        pile = []
        with pytest.raises(tensord.StoreFull, match=r"to spare|leaves only"):
            pile_up(store, pile)
        taken = status_bytes(store.pid, "RssAnon") + store.stats()["used_bytes"]
        assert taken > ROOM / 3
        if pile_up is pile_up_buffers and limit == "addresses":  # or later requests fail by chance
            assert status_bytes(store.pid, "VmSize") < 2 * ROOM - 16 * MIB
        assert_old_data_reads(store)
        pile.clear()
        for name in set(store) - {"old"}:
            del store[name]
        wait_until(lambda: store.stats()["used_bytes"] < MIB)
        size = ROOM // 2 if limit == "cgroup" else ROOM // 8  # the heap keeps its addresses
        assert store.put("again", {"x": np.ones(size, np.uint8), **KEYS})["x"].all()


def test_results_cannot_pile_up_in_a_heap_that_has_been_large_before(folder):
    with cramped_store(folder, "cgroup") as store:
        with pytest.raises(tensord.StoreFull):
            pile_up_names(store, [])
        for name in store.keys()[2:-2]:
            del store[name]
        store.put("data", {"x": np.ones(ROOM // 2, np.uint8)})
        with pytest.raises(tensord.StoreFull, match="out of heap memory"):
            pile_up_results(store, [])


def test_a_large_heap_shrinks_when_its_names_have_gone(store):
    before = status_bytes(store.pid, "RssAnon")
    for number in range(2500):
        store.put(f"new{number}", KEYS)
    assert status_bytes(store.pid, "RssAnon") > before + 64 * MIB
    time.sleep(1)  # the daemon looks at its heap once a second
    for number in range(2499):  # the last keeps the heap from simply getting shorter
        del store[f"new{number}"]
    wait_until(lambda: status_bytes(store.pid, "RssAnon") < before + 16 * MIB)


def test_a_repeated_part_of_a_stack_is_kept_once(store):
    part = store.tensordict({str(number): np.ones(0) for number in range(1000)})
    before = status_bytes(store.pid, "VmHWM")
    assert tensord.stack([part] * 1000)["999"].shape == (1000, 0)
    assert status_bytes(store.pid, "VmHWM") < before + 16 * MIB


def gather_from_a_large_index(store):
    return store["old"][store.zeros({"rows": np.int8(0)}, [60 * MIB])["rows"]]


def sample_many_small_rows(store, count):
    buffer = store.replay_buffer(None, 10)
    buffer.add({"x": True})
    return buffer.sample(count)


def stack_many_leaves(store):
    wide = store.tensordict({str(number): np.zeros(1, bool) for number in range(2048)})
    return tensord.stack([wide] * 4096)


GULPS = {
    "data": lambda store: store.zeros({"x": np.uint8(0)}, [4 * ROOM]),
    "small rows": lambda store: store.replay_buffer("new", 6_000_000, {"x": True}),
    "index": gather_from_a_large_index,
    "sample": lambda store: sample_many_small_rows(store, 100_000_000),
    "sample whose parts each fit": lambda store: sample_many_small_rows(store, 16_000_000),
    "stack": stack_many_leaves,
}


@pytest.mark.parametrize("limit", ["cgroup", "addresses"])
def test_the_daemon_refuses_what_one_request_would_need(folder, limit):
    with cramped_store(folder, limit) as store:
        for name, gulp in GULPS.items():
            with pytest.raises(tensord.StoreFull, match=r"to spare|leaves only"):
                gulp(store)
            assert store.keys() == ["old"], name
            assert_old_data_reads(store)
            assert store["old"][[7, 3]]["x"].tolist() == [7, 3]


def test_the_default_budget_is_half_of_the_cgroup(folder):
    with memory_cgroup(ROOM) as group:
        code = "with tensord.launch() as store: print(store.stats()['limit_bytes'])"
        assert output_of(code, under=group.under) == str(ROOM // 2)
        wait_until(lambda: not (group.folder / "cgroup.procs").read_text())


def test_a_client_that_shares_the_cgroup_is_refused_and_not_killed():
    code = """
        with tensord.launch(memory="64GiB") as store:
            own = np.ones(100 << 20, np.uint8)
            kept = []
            try:
                while True:
                    kept.append(store.tensordict({"x": own[: 3 << 20]}))
            except tensord.StoreFull:
                print(len(kept) > 5, all(td["x"].all() for td in kept))
    """
    with memory_cgroup(ROOM) as group:
        assert output_of(code, under=group.under) == "True True"
        wait_until(lambda: not (group.folder / "cgroup.procs").read_text())
        assert group.kills() == 0


def test_a_client_out_of_addresses_is_refused_and_recovers(store):
    code = """
        import re, resource
        store = tensord.connect(sys.argv[1])
        old = store["old"]
        (size,) = re.findall(r"VmSize:\\s+(\\d+)", open("/proc/self/status").read())
        resource.setrlimit(resource.RLIMIT_AS, (1024 * int(size) + (300 << 20), -1))
        for attempt in (
            lambda: store["large"],
            lambda: store.put("new", {"x": np.broadcast_to(np.uint8(1), 400 << 20)}),
            lambda: old.expand(500, len(old)).clone(),
        ):
            try:
                attempt()
            except tensord.StoreFull as error:
                print(error)
        assert "new" not in store and old[[7, 3]]["x"].tolist() == [7, 3]
        for name in ("a", "b", "c"):  # each fits, once the one before is no longer mapped
            assert not store[name]["x"][-1]
    """
    store.put("old", {"x": OLD}, [len(OLD)])
    for name, size in {"large": 400, "a": 200, "b": 200, "c": 200}.items():
        store[name] = store.zeros({"x": np.uint8(0)}, [size * MIB])
    errors = output_of(code, store.socket).splitlines()
    assert len(errors) == 3
    assert all(re.match(r"cannot map .* of shared memory", error) for error in errors)


@pytest.mark.parametrize(
    "options", [{}, {"sampler": "prioritized", "remover": "lowest_priority", "n_step": 3}]
)
def test_a_buffers_bookkeeping_is_charged_to_the_budget(options):
    rows = 1_000_000
    like = {"reward": np.float32(0), "done": False}
    with tensord.launch(memory="192MiB") as store:
        idle = status_bytes(store.pid, "RssAnon")
        with pytest.raises(tensord.StoreFull, match="keeping track of the rows takes"):
            store.replay_buffer("replay", 3 * rows, like, **options)
        buffer = store.replay_buffer("replay", rows, like, **options)
        buffer.extend({"reward": np.ones(2 * rows, np.float32), "done": np.zeros(2 * rows, bool)})
        buffer.sample(1, length=4)
        stats = store.stats()
        charged = stats["named_bytes"] - buffer.stats()["bytes"]
        assert stats["used_bytes"] - stats["named_bytes"] < 4 * MIB
        assert status_bytes(store.pid, "RssAnon") - idle == pytest.approx(charged, rel=0.1)
        del buffer, store["replay"]
        wait_until(lambda: store.stats()["used_bytes"] == 0)


def test_a_buffer_that_grows_as_the_daemon_stops_takes_nothing_that_is_held(store, daemon):
    held = store.tensordict({"x": np.full(MIB, 7, np.uint8)})["x"]
    with tensord.connect(daemon.socket) as actor:
        buffer = actor.replay_buffer(None, 4, frame_stack={"obs": 4})
        for step in np.random.default_rng(0).integers(0, 256, (4, 4, 64), np.uint8):
            buffer.add({"obs": step})
        daemon.terminate()
        daemon.wait()
    assert (held == 7).all()


def test_mixed_sizes_in_a_full_store_are_refused_only_past_the_budget():
    budget, rng, kept = 64 * MIB, np.random.default_rng(0), []
    with tensord.launch(memory=budget) as store:
        for turn in range(30_000):
            size = 1 + int(2 ** rng.uniform(6, 14 + turn // 3000 % 5 * 2))
            while True:
                try:
                    kept.append((store.tensordict({"x": np.full(size, turn, np.uint16)}), turn))
                    break
                except tensord.StoreFull:
                    assert store.stats()["used_bytes"] + 2 * size + 65536 > budget
                    for _ in range(len(kept) // 20 + 1):
                        td, number = kept.pop(rng.integers(len(kept)))
                        assert (td["x"] == number).all()
                    del td
            if turn % 500 == 0:
                assert segment_bytes(store.pid) < budget * 9 / 8 + 20 * MIB
                assert Footprint.of(store.pid) <= Footprint(9, 9, 1, 10)
                assert Footprint.of(os.getpid()).mappings <= 12
                assert status_bytes(store.pid, "RssAnon") < 16 * MIB


FORKS_WHEN_TOLD = """
    td = tensord.connect(sys.argv[1]).tensordict({"x": np.arange(4)}, [4])
    print("connected")
    input()
    if os.fork():
        sys.exit(os.wait()[1])
    print(os.getpid())
    try:
        td[[1]]
    except tensord.Disconnected as error:
        print(td["x"].sum(), error)
"""


def test_a_child_whose_socket_the_daemon_cannot_take_is_sent_to_the_log(daemon):
    with python(FORKS_WHEN_TOLD, daemon.socket) as parent:
        assert parent.stdout.readline() == "connected\n"
        limits = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        daemon.send_signal(signal.SIGSTOP)  # so that the child asks before its socket is dropped
        print(file=parent.stdin, flush=True)
        wait_until_asleep(int(parent.stdout.readline()))
        daemon.send_signal(signal.SIGCONT)
        assert re.fullmatch(r"6 .*log says why\n", parent.stdout.readline())
        assert "no file descriptor is free" in daemon.stderr.readline()
