"""Small copies, which the client makes itself in blocks that it reuses."""

import os
import signal
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import tensord
from support import (
    MIB,
    assert_clean_exit,
    calls,
    freeze,
    in_a_loop,
    output_of,
    python,
    start_daemon,
    wait_until,
    wait_until_asleep,
)

X = np.arange(4096 * 8).reshape(4096, 8)
ROWS = np.arange(4095, 0, -7)
COPIES = {
    "gather": (lambda td: td[ROWS], lambda x: x[ROWS]),
    "mask": (lambda td: td[X[:, 0] % 3 == 0], lambda x: x[::3]),
    "clone": (lambda td: td.clone(), lambda x: x),
    "contiguous": (lambda td: td[::2].contiguous(), lambda x: x[::2]),
    "stack": (lambda td: tensord.stack(td.split(1024)), lambda x: x.reshape(4, 1024, -1)),
    "cat": (lambda td: tensord.cat([td[9:], td[:9]]), lambda x: np.roll(x, -9, 0)),
}


def address(td):
    return td["x"].ctypes.data


@pytest.mark.parametrize("name", COPIES)
@pytest.mark.parametrize(("width", "derives"), [(8, 0), (8192, 1)])
def test_the_client_copies_little_and_the_daemon_much(store, name, width, derives):
    x = np.arange(4096 * width).reshape(4096, width)
    ours, theirs = COPIES[name]
    result = ours(store.put("data", {"x": x}, [4096]))
    assert np.array_equal(result["x"], theirs(x))
    assert calls(store, "derive") == derives
    assert store.stats()["rows_gathered"] == len(result)


def test_index_arrays_count_by_what_they_broadcast_to(store):
    td = store.put("data", {"x": X}, X.shape)
    rows = np.arange(4096)
    for first, derives in (rows, 0), (rows[:1100, None], 1):
        assert np.array_equal(td[first, rows % 8]["x"], X[first, rows % 8])
        assert calls(store, "derive") == derives


@pytest.mark.parametrize("after_a_refusal", [False, True])
def test_repeated_copies_need_few_requests(store, after_a_refusal):
    td = store.put("data", {"x": X}, [4096])
    if after_a_refusal:  # by a worker, which keeps the shelves clear meanwhile
        with pytest.raises(tensord.StoreFull):
            store.tensordict({"x": np.broadcast_to(np.uint8(1), store.stats()["limit_bytes"])})
    for turn in range(2000):
        assert td[ROWS - turn % 2]["x"][0, 0] == X[ROWS[0] - turn % 2, 0]
    assert calls(store, "reserve") < 200


def test_a_block_is_not_reused_while_anyone_can_see_it(store):
    td = store.put("data", {"x": X}, [4096])
    queue = store.queue("queue")
    array, view = td[ROWS]["x"], td[ROWS][1:]
    store["named"] = td[ROWS]
    queue.put(td[ROWS])
    assert len({address(td[ROWS - 1]) for _ in range(20)}) < 20
    for kept in (array, store["named"]["x"], queue.get()["x"]):
        assert np.array_equal(kept, X[ROWS])
    assert np.array_equal(view["x"], X[ROWS[1:]])


def test_a_queue_copies_the_leaves_that_a_copy_shares_with_its_source(store):
    td = store.tensordict({"shared": X, "copied": X}, [4096])
    td["copied"] = td["copied"][:, ::2]
    queue = store.queue("queue")
    queue.put(td.contiguous())
    td["shared"][:] = -1
    assert np.array_equal(queue.get()["shared"], X)


def test_a_fork_shares_no_block_that_is_reused_and_leaks_none(store):
    code = """
        store = tensord.connect(sys.argv[1])
        td = store.tensordict({"x": np.arange(1000)}, [1000])
        rows = np.arange(500)
        kept, dropped = td[rows], td[rows]
        del dropped
        (read, write), pid = os.pipe(), os.fork()
        if not pid:
            os.read(read, 1)
            holds = [c["held_bytes"] for c in store.stats()["clients"] if c["pid"] == os.getpid()]
            print(np.array_equal(kept["x"], rows), td[rows + 2]["x"][0], holds)
            os._exit(0)
        del kept
        [td[rows + 1] for _ in range(9)]
        os.write(write, b"!")
        os.wait()
    """
    assert output_of(code, store.socket) == f"True 2 [{8192 + 4096}]"


@pytest.mark.parametrize(
    ("budget", "dropped"),
    [(3 * MIB, 2 * MIB), (256 * MIB, 16 * MIB)],  # on the loop; by workers
)
def test_what_a_stalled_client_has_dropped_is_there_for_others(folder, budget, dropped):
    code = """
        store = tensord.connect(sys.argv[1])
        store.tensordict({"x": np.ones(int(sys.argv[2]), np.uint8)})
        print("x" in store), sys.stdin.readline()
    """
    daemon = start_daemon(os.path.join(folder, "s"), "--memory", str(budget))
    with python(code, daemon.socket, dropped) as client, tensord.connect(daemon.socket) as store:
        everything = np.ones(budget, np.uint8)
        assert client.stdout.readline() == "False\n"
        freeze(client)
        assert store.put("all", {"x": everything}, [budget])["x"].all()
    assert_clean_exit(daemon)


@contextmanager
def signalling(pid, number):
    """Sends the signal once this thread waits."""
    thread = threading.Thread(target=lambda: (wait_until_asleep(os.getpid()), os.kill(pid, number)))
    thread.start()
    try:
        yield
    finally:
        thread.join()


def private(store, size):
    return store.tensordict({"x": np.ones(size, np.uint8)})


def deleted(store, size):
    td = store.put("name", {"x": np.ones(size, np.uint8)})
    del store["name"]
    return td


def queue_of(store, size):
    queue = store.queue("queue")
    queue.put({"x": np.ones(size, np.uint8)})
    del store["queue"]
    return queue


DROPPED = {
    "shelved": [(private, 2 * MIB)],
    "released": [(deleted, 2 * MIB)],
    "both": [(private, 4096), (deleted, 4096), (private, MIB), (deleted, MIB)],
    "more than a turn serves": [(deleted, 8192)] * 300,
    "a queue": [(queue_of, 2 * MIB)],
}


@contextmanager
def two_clients(folder, budget):
    daemon = start_daemon(os.path.join(folder, "s"), "--memory", budget)
    try:
        with tensord.connect(daemon.socket) as store, tensord.connect(daemon.socket) as other:
            yield daemon, store, other
    finally:
        assert_clean_exit(daemon)


@contextmanager
def overtaking(daemon, store, held):
    """Drops what another client holds. The daemon comes to `store`'s next messages first."""
    first = private(store, 64)
    wait_until_asleep(daemon.pid)
    freeze(daemon)
    del first
    while held:
        held.pop(0)
    with signalling(daemon.pid, signal.SIGCONT):
        yield


@pytest.mark.parametrize("name", DROPPED)
def test_what_was_dropped_is_there_before_the_daemon_has_heard(folder, name):
    with two_clients(folder, "3MiB") as (daemon, store, other):
        held = [make(other, size) for make, size in DROPPED[name]]
        with overtaking(daemon, store, held):
            assert private(store, 3 * MIB - 8192)["x"].all()


@pytest.mark.parametrize("drops_a_writer", [False, True])
def test_a_buffer_that_runs_short_reads_releases_but_ends_no_writer(folder, drops_a_writer):
    rows = np.arange(248, dtype=np.uint8).repeat(1024).reshape(62, -1)  # no two frames are alike
    with two_clients(folder, "16MiB") as (daemon, store, other):
        buffer = store.replay_buffer("buffer", 200, frame_stack={"obs": 4})
        writer = other["buffer"].writer()
        writer.add({"obs": rows[0]})
        buffer.extend({"obs": rows[1:50]})
        held = [deleted(other, 15 * MIB - store.stats()["used_bytes"])]
        if drops_a_writer:
            held.insert(0, writer)
            del writer
        with overtaking(daemon, store, held):
            buffer.extend({"obs": rows[50:]})
            evicted = buffer.stats()["evicted_early"]
        assert np.array_equal(buffer.rows()["obs"], rows[evicted:])
        assert drops_a_writer or not evicted


def test_a_client_takes_no_block_from_under_a_daemon_that_is_clearing_its_shelf(daemon):
    code = """
        import ctypes, pathlib
        store = tensord.connect(sys.argv[1])
        held = [store.tensordict({"x": np.ones(size)}) for size in (1000, 2000, 4000)]
        maps = pathlib.Path("/proc/self/maps").read_text().splitlines()
        (lane,) = (int(line.split("-")[0], 16) for line in maps if "tensord-lane" in line)
        shelf = (ctypes.c_uint64 * 72).from_address(lane + 65920)
        print("ready"), sys.stdin.readline()
        del held[:2]
        shelf[0] = shelf[8] = 0  # the daemon has come as far as the first slot
        del held[0]
        print(np.count_nonzero(shelf[8:]))
    """
    with python(code, daemon.socket) as client:
        assert client.stdout.readline() == "ready\n"
        freeze(daemon)
        print(file=client.stdin, flush=True)
        shelved = client.stdout.readline()
        daemon.send_signal(signal.SIGCONT)
    assert shelved == "2\n"


def interrupt(daemon, call):
    """Leaves the call's request in the lane of a stopped daemon."""
    freeze(daemon)
    with pytest.raises(KeyboardInterrupt), signalling(os.getpid(), signal.SIGINT):
        call()


def test_a_copy_sees_an_interrupted_write(store, daemon):
    td = store.put("data", {"x": np.zeros(1000)}, [1000])
    td.clone()
    interrupt(daemon, lambda: td.fill_("x", 1))
    with signalling(daemon.pid, signal.SIGCONT):
        assert td.clone()["x"].all()


def test_the_source_of_an_interrupted_write_is_not_reused(store, daemon):
    td = store.put("data", {"x": np.zeros(1000)}, [1000])
    sources = [store.tensordict({"x": np.ones(1000)}, [1000])]
    interrupt(daemon, lambda: td.update_(sources[0]))
    sources.clear()
    with signalling(daemon.pid, signal.SIGCONT):
        other = store.tensordict({"x": np.full(1000, 2.0)}, [1000])
    store.keys()
    assert (td["x"].min(), td["x"].max(), other["x"].min()) == (1, 1, 2)


def test_a_write_that_must_copy_its_source_finds_the_room_too():
    with tensord.launch(memory="256MiB") as store:
        td = store.put(
            "data", {"x": np.arange(120, dtype=np.uint8).repeat(MIB).reshape(120, MIB)}, [120]
        )
        td[np.arange(30)]
        td[1:] = td[:-1]
        assert td["x"][:, -1].tolist() == [0, *range(119)]


def test_a_worker_finds_the_room_that_others_keep_dropping():
    with tensord.launch(memory="49MiB") as store, tensord.connect(store.socket) as other:
        td = store.put("data", {"x": np.ones((1024, 1024), np.int32)}, [1024])
        same, sizes = other["data"], (1000, 490, 240, 110)  # each under 4 MiB, but not together
        with in_a_loop(lambda number: same[np.arange(sizes[number % 4])]):
            for _ in range(60):
                assert td[np.arange(10240) % 1024]["x"][-1].all()


def drop_all_that_is_free(store):
    stats = store.stats()
    store.tensordict({"x": np.ones(stats["limit_bytes"] - stats["used_bytes"] - 2**16, np.uint8)})


def test_a_new_window_length_finds_the_room_too():
    with tensord.launch(memory="32MiB") as store:
        buffer = store.replay_buffer(None, 100_000)
        buffer.extend({"n": np.arange(9), "done": np.zeros(9, bool)})
        drop_all_that_is_free(store)
        assert buffer.sample(1, length=9)["n"].tolist() == [list(range(9))]


def test_a_buffer_evicts_no_row_for_what_was_dropped():
    with tensord.launch(memory="32MiB") as store:
        buffer = store.replay_buffer(None, 100, frame_stack={"obs": 4})
        rows = np.arange(400).repeat(1000).reshape(100, -1)  # no two frames are alike
        buffer.add({"obs": rows[0]})
        drop_all_that_is_free(store)
        buffer.extend({"obs": rows[1:]})
        assert np.array_equal(buffer.rows()["obs"], rows)


def test_a_result_takes_no_more_for_what_was_dropped_before(store):
    store.tensordict({"x": np.ones(MIB, np.uint8)})
    store.put("data", {"x": np.ones(MIB - 2**16, np.uint8)})
    assert store.stats()["used_bytes"] == MIB - 2**16


def test_copies_soon_raise_once_the_daemon_has_gone(store, daemon):
    td = store.put("data", {"x": X}, [4096])
    td[ROWS]
    daemon.send_signal(signal.SIGKILL)
    daemon.wait()
    with pytest.raises(tensord.Disconnected):
        wait_until(lambda: td[ROWS]["x"][0, 0] != X[ROWS[0], 0])


def assert_whole_while_changing(td, states=300):
    """Each write sets all of `td` to one number."""
    seen, rows = set(), np.arange(len(td))[::-1].copy()
    while len(seen) < states:
        for copy in (td[rows], td.clone(), tensord.cat([td[1:], td[:1]])):
            numbers = {end for leaf in copy.values() for end in (leaf.min(), leaf.max())}
            assert len(numbers) == 1
            seen |= numbers


def zeros(rows):
    return {key: np.zeros((rows, 16), np.int64) for key in "ab"}


@pytest.mark.parametrize("rows", [1000, 30_000])  # written on the daemon's loop, and by workers
def test_another_clients_write_tears_no_copy(store, rows):
    code = """
        td = tensord.connect(sys.argv[1])["data"]
        for number in range(2**60):
            td[:] = number
    """
    td = store.put("data", zeros(rows), [rows])
    with python(code, store.socket):
        assert_whole_while_changing(td, 300_000 // rows + 30)


def test_another_threads_private_write_tears_no_copy(store):
    td = store.tensordict(zeros(10_000), [10_000])
    with in_a_loop(lambda number: td.__setitem__(slice(None), number)):
        assert_whole_while_changing(td, 60)


def test_a_write_to_an_index_in_the_store_tears_no_copy(store):
    code = """
        index = tensord.connect(sys.argv[1])["index"]
        for number in range(2**60):
            index[:] = number % 4096
    """
    td = store.put("data", {"x": np.arange(4096)}, [4096])
    rows = store.put("index", {"rows": np.zeros(50_000, np.int64)}, [50_000])["rows"]
    seen = set()
    with python(code, store.socket):
        while len(seen) < 200:
            taken = td[rows]["x"]
            assert taken.min() == taken.max()
            seen.add(taken[0])


def test_the_threads_that_help_to_copy_end_by_themselves_and_before_a_fork(store):
    code = """
        threads = lambda: set(os.listdir("/proc/self/task"))
        store, x = tensord.connect(sys.argv[1]), np.arange(2**20)
        copies = lambda: np.array_equal(store.tensordict({"x": x}, [2**20])["x"], x)
        others = threads()
        assert copies()
        while threads() - others:
            time.sleep(0.01)
        for attempt in range(20):  # a thread that has been joined may still be listed for a moment
            assert copies()
            if not os.fork():
                os._exit(not copies())
            left = threads() - others
            assert os.wait()[1] == 0
            if not left:
                break
        print(len(left))
    """
    assert output_of(code, store.socket) == "0"


def test_a_loader_that_outruns_the_daemon_gathers_too_and_keeps_its_order(store, daemon):
    batch = 256
    td = store.put("data", {"x": np.arange(64 * batch)}, [64 * batch])
    loaders = [store.loader(td, batch, shuffle=True, seed=3) for _ in range(2)]
    expected = np.concatenate([each["x"] for each in loaders[0]])
    before = calls(store, "derive")
    batches = iter(loaders[1])
    taken = [next(batches)["x"].copy()]
    store.keys()  # so all that was sent ahead has been answered
    freeze(daemon)
    with signalling(daemon.pid, signal.SIGCONT):
        taken += [each["x"].copy() for each in batches]
    assert np.array_equal(np.concatenate(taken), expected)
    assert calls(store, "derive") - before < 64
