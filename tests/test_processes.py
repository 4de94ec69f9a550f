"""Forks, threads, deaths and stalls."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensord
from support import MIB, freeze, output_of, python, used_becomes, wait_until, wait_until_asleep


def test_eight_forked_workers_and_their_parent_share_one_store(store):
    code = """
        store = tensord.connect(sys.argv[1])
        td = store.put("x", {"x": np.arange(1000)}, [1000])
        children = []
        while len(children) < 8 and (pid := os.fork()):
            children.append(pid)
        random = np.random.default_rng(os.getpid())
        for rows in random.integers(0, 1000, (500, 50)):
            assert np.array_equal(td[rows]["x"], rows)
        assert os.getpid() in [client["pid"] for client in store.stats()["clients"]]
        if pid:
            print([os.waitpid(child, 0)[1] for child in children])
    """
    assert output_of(code, store.socket) == str([0] * 8)


@pytest.mark.parametrize("circumstance", ["plain", "daemon stopped", "lane full", "no descriptors"])
def test_an_inherited_batch_keeps_its_values_after_the_parent_has_gone(store, daemon, circumstance):
    code = """
        import resource, signal
        store = tensord.connect(sys.argv[1])
        td = store.tensordict({"x": np.arange(100_000)}, [100_000])
        batch = td[np.arange(50_000)]["x"]
        extras = [td[[0]] for _ in range(10_000 * (sys.argv[2] == "lane full"))]
        if sys.argv[2] == "no descriptors":
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        elif sys.argv[2] != "plain":
            os.kill(store.pid, signal.SIGSTOP)
        del td, extras
        if os.fork():
            del batch
            os._exit(0)
        sys.stdin.readline()
        print(np.array_equal(batch, np.arange(50_000)))
    """
    with python(code, store.socket, circumstance) as parent:
        assert parent.wait(30) == 0
        daemon.send_signal(signal.SIGCONT)
        if circumstance in ("plain", "daemon stopped"):
            wait_until(lambda: parent.pid not in [c["pid"] for c in store.stats()["clients"]])
        for _ in range(20):
            [store.tensordict({"x": np.full(50_000, -1)}) for _ in range(8)]
        assert parent.communicate("\n")[0] == "True\n"
    used_becomes(store, 0)


def test_a_child_does_not_hide_its_parents_death(store):
    code = """
        store = tensord.connect(sys.argv[1])
        if os.fork():
            held = store.tensordict({"x": np.ones(1 << 17)})
            print("holding")
        sys.stdin.read()
    """
    with python(code, store.socket) as parent:
        parent.stdout.readline()
        holders = {client["pid"]: client["held_bytes"] for client in store.stats()["clients"]}
        assert holders[parent.pid] == MIB
        parent.kill()
        used_becomes(store, 0)
        assert len(store.stats()["clients"]) == 2


def test_forking_while_other_threads_make_requests(store):
    code = """
        import threading, warnings
        warnings.simplefilter("ignore")
        td = tensord.connect(sys.argv[1]).put("x", {"x": np.arange(1 << 20)}, [1 << 20])
        def work(rows):
            assert np.array_equal(td[np.arange(rows)]["x"], np.arange(rows))
        def loop(rows):
            while True:
                work(rows)
        for rows in (10, 1 << 20):
            threading.Thread(target=loop, args=[rows], daemon=True).start()
        for _ in range(30):
            if not (pid := os.fork()):
                work(100)
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0
        print("done")
    """
    assert output_of(code, store.socket) == "done"


def test_threads_share_a_store_while_one_of_them_waits(store):
    td = store.put("x", {"x": np.arange(1 << 20)}, [1 << 20])

    def work(seed):
        random = np.random.default_rng(seed)
        for turn in range(100):
            rows = random.integers(0, 1 << 20, 200_000 if turn % 25 == 0 else 20)
            assert np.array_equal(td[rows]["x"], rows)
            td[f"key{seed}"] = td["x"]
            assert td[f"key{seed}"][turn] == turn
            del td[f"key{seed}"]

    with ThreadPoolExecutor(7) as pool:
        waiter = pool.submit(store.get, "later", timeout=200)
        list(pool.map(work, range(6)))
        store.put("later", {"x": 5})
        assert waiter.result()["x"] == 5
    assert list(td.keys()) == ["x"]


WRITER = """
    td = tensord.connect(sys.argv[1])["shared"]
    rows = np.arange(len(td))[::-1].copy()
    print("writing")
    for value in range(int(sys.argv[2]), 1 << 62, 2):
        source = {key: np.full(leaf.shape, value) for key, leaf in td.items()}
        td[rows if value % 4 > 1 else slice(None)] = source
"""


def is_whole(td, read=lambda td: td[np.arange(len(td))]):
    batch = read(td)
    value = batch["a"].flat[0]
    assert (batch["a"] == value).all()
    assert (batch["b"] == value).all()
    return int(value)


@pytest.mark.parametrize("width", [4, 40_000], ids=["on the loop", "on workers"])
def test_gathers_never_see_half_of_a_write(store, width):
    td = store.put("shared", {key: np.zeros((16, width), int) for key in "ab"}, [16])
    with python(WRITER, store.socket, 1), python(WRITER, store.socket, 2):
        seen = set()
        wait_until(
            lambda: (
                seen.add(is_whole(td)) or (len(seen) > 40 and len({v % 2 for v in seen if v}) == 2)
            )
        )


def test_copies_never_see_half_of_a_write(store):
    td = store.put("shared", {key: np.zeros((16, 40_000), int) for key in "ab"}, [16])
    other = tensord.connect(store.socket)
    copies = [
        lambda td: store.tensordict({"nested": td})["nested"],
        lambda td: store.tensordict(td.to_dict()),
        lambda td: other.tensordict(td),
        lambda td: other.tensordict({"nested": td})["nested"],
    ]
    with python(WRITER, store.socket, 1):
        for copy in copies:
            seen = set()
            wait_until(lambda seen=seen, copy=copy: seen.add(is_whole(td, copy)) or len(seen) > 20)


def test_many_forks_behind_a_full_lane_are_served_though_the_parent_has_gone(store, daemon):
    code = """
        import signal
        store = tensord.connect(sys.argv[1])
        td = store.tensordict({"x": np.arange(4)}, [4])
        extras = [td[[0]] for _ in range(10_000)]
        os.kill(store.pid, signal.SIGSTOP)
        del extras
        for _ in range(100):
            if not os.fork():
                os.write(1, b"%d" % td[[3]]["x"][0])
                break
        os._exit(0)
    """
    with python(code, store.socket) as parent:
        assert parent.wait(60) == 0
        daemon.send_signal(signal.SIGCONT)
        assert parent.stdout.read() == "3" * 100


def test_a_thread_that_writes_as_the_interpreter_exits_blocks_nothing(store):
    code = """
        import threading
        store = tensord.connect(sys.argv[1])
        class Last:
            def __del__(self, names=store.keys, nap=time.sleep, write=os.write):
                nap(0.1), write(1, b"%r" % names())
        sys.last = Last()
        td = store.zeros({"x": 0.0}, [1 << 23])
        def write():
            while True:
                td.zero_()
        threading.Thread(target=write, daemon=True).start()
        time.sleep(0.05)
    """
    assert output_of(code, store.socket) == "[]"


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_writer_struck_at_any_moment_holds_up_nobody(store, blow):
    td = store.put("shared", {key: np.zeros((16, 40_000), int) for key in "ab"}, [16])
    used = store.stats()["used_bytes"]
    for delay in np.random.default_rng(0).random(8) / 30:
        with python(WRITER, store.socket, 1) as writer:
            writer.stdout.readline()
            time.sleep(delay)
            writer.send_signal(blow)
            is_whole(td)
            td[:] = 0
            is_whole(td)
        used_becomes(store, used)


def test_waiting_calls_raise_when_the_daemon_dies_or_the_store_closes(store, daemon):
    closing = tensord.connect(daemon.socket)
    with ThreadPoolExecutor(4) as pool:
        waits = [pool.submit(s.get, "never", timeout=200) for s in (closing, closing, store, store)]
        wait_until(lambda: store.stats()["waiting"] == 4)
        closing.close()
        assert all(isinstance(wait.exception(30), tensord.Disconnected) for wait in waits[:2])
        daemon.kill()
        assert all(isinstance(wait.exception(30), tensord.Disconnected) for wait in waits[2:])
    daemon.wait()


def test_a_stopped_daemon_times_out_and_then_serves_again(store, daemon):
    store.put("x", {"x": 1})
    freeze(daemon)
    with pytest.raises(tensord.Timeout, match="did not answer"):
        store.get("x", timeout=0.01)
    with pytest.raises(TimeoutError):
        tensord.connect(daemon.socket, timeout=0.01)
    with pytest.raises(tensord.Timeout), tensord.timeout(0.01):
        store["x"]
    daemon.send_signal(signal.SIGCONT)
    assert store["x"]["x"] == 1


def test_ctrl_c_ends_a_wait_and_its_result_is_given_back(store, daemon):
    code = """
        store = tensord.connect(sys.argv[1])
        td = store.tensordict({"x": np.ones(32)}, [32])
        td.clone()
        large = td.expand(2**18, 32)  # for the daemon to copy
        for wait in (lambda: store.get("never", timeout=200), large.clone):
            try:
                print("ready"), sys.stdin.readline(), print("waiting"), wait()
            except KeyboardInterrupt:
                print("interrupted")
        sys.stdin.readline()
    """
    with python(code, store.socket) as client:
        for stops_daemon in (False, True):
            assert client.stdout.readline() == "ready\n"
            if stops_daemon:
                freeze(daemon)
            print(file=client.stdin, flush=True)
            assert client.stdout.readline() == "waiting\n"
            wait_until_asleep(client.pid)
            client.send_signal(signal.SIGINT)
            assert client.stdout.readline() == "interrupted\n"
        daemon.send_signal(signal.SIGCONT)
        wait_until(lambda: store.stats()["rows_gathered"] > 2**18)  # the clone has been made
        used_becomes(store, 256)
