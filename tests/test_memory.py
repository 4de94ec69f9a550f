"""What you hold stays yours, a private result is private, and full means an error."""

import gc
import os
import re
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import tensord
from support import (
    MIB,
    Footprint,
    freeze,
    output_of,
    python,
    shared_pss,
    start_daemon,
    used_becomes,
    wait_until,
    wait_until_steady,
)


def churn(store):
    """Would overwrite any block that had been given back."""
    for size in (1, 1000, 100_000):
        [store.tensordict({"x": np.full(size, -1)}) for _ in range(8)]


@pytest.mark.parametrize("event", ["next batch", "del", "replace", "close", "SIGTERM", "SIGKILL"])
def test_arrays_outlive(store, daemon, event):
    own = tensord.connect(daemon.socket)
    td = own.put("x", {"x": np.arange(100_000)}, [100_000])
    whole, batch = td["x"], td[np.arange(1000)]["x"]
    if event == "next batch":
        td[np.zeros(1000, int)]
    del td
    if event in ("del", "close"):
        del own["x"]
    if event == "replace":
        own.put("x", {"x": np.zeros(100_000, int)})
    if event == "close":
        own.close()
    if event.startswith("SIG"):
        daemon.send_signal(getattr(signal, event))
        daemon.wait()
    else:
        churn(store)
    assert np.array_equal(whole, np.arange(100_000))
    assert np.array_equal(batch, np.arange(1000))
    if event == "close" or event.startswith("SIG"):
        with pytest.raises(tensord.Disconnected):
            own.keys()


def test_a_closed_store_hangs_up_with_its_last_array(store):
    own = tensord.connect(store.socket)
    array = own.tensordict({"x": np.ones(3)})["x"]
    own.close()
    assert len(store.stats()["clients"]) == 2
    del array
    wait_until(lambda: len(store.stats()["clients"]) == 1)


def test_results_are_private_and_views_alias(store):
    td = store.put("x", {"x": np.zeros((4, 2))}, [4])
    results = [
        td[[0, 1, 2, 3]],
        td[np.ones(4, bool)],
        tensord.stack([td]),
        tensord.cat([td]),
        td.clone(),
    ]
    for number, result in enumerate(results):
        result["x"][...] = number + 1
    assert not store["x"]["x"].any()
    assert [result["x"].mean() for result in results] == [1, 2, 3, 4, 5]
    for number, view in enumerate([td[0], td[1:2], td.split(1)[2], td.unbind()[3]]):
        view["x"][...] = number
    assert store["x"]["x"][:, 0].tolist() == [0, 1, 2, 3]


def test_zeros_never_show_stale_bytes(store):
    churn(store)
    for size in (1, 1000, 100_000):
        zeros = store.zeros({"x": np.int64(5), "n": {"y": np.ones(2, bool)}}, [size, 1])
        assert zeros["n", "y"].shape == (size, 1, 2)
        assert not zeros["x"].any()
        assert not zeros["n", "y"].any()


def test_a_full_store_says_who_holds_what_and_recovers():
    with tensord.launch(memory="8MiB") as store:
        td = store.put("old", {"x": np.ones((4, MIB), np.uint8)}, [4])
        batch = td[[0, 1, 2]]
        message = (
            rf"asked for 2.0 MiB with 1.0 MiB free of 8.0 MiB.*pid {os.getpid()} holds 7.0 MiB"
        )
        for attempt in (
            lambda: td[[0, 1]],
            lambda: store.put("old", td[:2]),
            lambda: store.put("new", {"x": np.ones(MIB // 4)}),
        ):
            with pytest.raises(tensord.StoreFull, match=message):
                attempt()
        assert store.keys() == ["old"]
        assert store["old"]["x"].sum() == 4 * MIB
        last = td[[3]]  # exactly the budget
        assert store.stats()["used_bytes"] == store.stats()["limit_bytes"]
        with pytest.raises(MemoryError):
            store.tensordict({"x": 1})
        del batch, last
        assert td[[0, 1, 2, 3]]["x"].all()


def test_a_budget_beyond_the_machine_still_refuses():
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    with tensord.launch(memory=4 * total) as store:
        with pytest.raises(tensord.StoreFull, match="the machine or its cgroup has only"):
            store.zeros({"x": np.uint8(0)}, [2 * total])
        assert (store.stats()["resident_bytes"], store.stats()["segments"]) == (0, 0)


def test_blocks_are_reused_and_idle_memory_goes_back(store, daemon):
    td = store.tensordict({"x": np.ones((64, MIB), np.uint8)}, [64])
    assert len({td[np.arange(32)]["x"].ctypes.data for _ in range(10)}) == 1
    assert store.stats()["resident_bytes"] == 96 * MIB
    del td
    wait_until(lambda: store.stats()["segments"] == 0)
    assert store.stats()["resident_bytes"] == 0
    assert Footprint.of(daemon.pid).memfds == daemon.idle.memfds


def test_releases_arrive_even_if_the_daemon_was_stopped_and_the_client_goes_quiet(store, daemon):
    own = tensord.connect(daemon.socket)
    td = own.tensordict({"x": np.arange(4)}, [4])
    batches = [td[[1]] for _ in range(20_000)]
    freeze(daemon)
    del td, batches  # far more than the lane holds, and this must not block
    daemon.send_signal(signal.SIGCONT)
    used_becomes(store, 0)


FEW_FILES = ["prlimit", "--nofile=64"]


def test_100_000_results_under_64_descriptors():
    code = """
        store = tensord.launch()
        td = store.put("x", {"x": np.arange(100_000)}, [100_000])
        kept = [td[np.array([n])]["x"] for n in range(100_000)]
        assert np.array_equal(np.concatenate(kept), td["x"])

        hogs = []
        try:
            while True:
                hogs.append(os.dup(0))
        except OSError:
            pass
        try:
            td[np.zeros(10_000_000, int)]  # needs a new segment
        except tensord.Error as error:
            print(error)
        os.close(hogs.pop())
        assert not td[np.zeros(10_000_000, int)]["x"].any()
    """
    assert "no file descriptor is free" in output_of(code, under=FEW_FILES)


def test_a_daemon_out_of_descriptors_says_so_and_recovers(folder):
    daemon = start_daemon(f"{folder}/few", under=FEW_FILES)
    try:
        stores = []
        with pytest.raises(tensord.Error, match="no file descriptor free for another client"):
            stores.extend(tensord.connect(daemon.socket) for _ in range(64))
        assert stores[0].put("x", {"x": 1})["x"] == 1
        del stores[1:]
        wait_until(lambda: len(stores[0].stats()["clients"]) == 1)
        assert "x" in tensord.connect(daemon.socket)
    finally:
        daemon.kill()
        daemon.communicate()


def test_a_gibibyte_fits_beside_a_small_dev_shm():
    isolate = ["unshare", "--mount"] + ([] if os.geteuid() == 0 else ["--map-root-user"])
    if subprocess.run([*isolate, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    code = f"""
        if len(sys.argv) == 1:
            script = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@" inside'
            os.execvp("unshare", [*{isolate}, "sh", "-c", script, "sh", *sys.orig_argv])
        td = tensord.launch(memory="2GiB").put("x", {{"x": np.broadcast_to(np.uint8(3), 1 << 30)}})
        shm = os.statvfs("/dev/shm")
        print(shm.f_blocks * shm.f_frsize >> 20, td["x"].min())
    """
    assert output_of(code) == "64 3"


READER = """
    td = tensord.connect(sys.argv[1]).get("data", readonly=True)
    while sys.stdin.readline():
        rows = np.random.permutation(len(td)).reshape(-1, 64)
        print(int(td["x"].sum()), sum(int(td[batch]["x"].sum()) for batch in rows))
"""


def test_eight_readers_cost_one_copy_over_epochs(store, daemon):
    store.put("data", {"x": np.ones((8192, 2048), np.int64)}, [8192])
    with ExitStack() as stack:
        readers = [stack.enter_context(python(READER, store.socket)) for _ in range(8)]
        for _ in range(3):
            for reader in readers:
                print(file=reader.stdin, flush=True)
            assert {reader.stdout.readline() for reader in readers} == {f"{2**24} {2**24}\n"}
            total = sum(shared_pss(p.pid) for p in [daemon, *readers]) + shared_pss("self")
            assert 127 * MIB <= total <= 1.1 * 128 * MIB


@pytest.mark.parametrize("daemon_first", [True, False])
def test_no_memory_outlives_a_kill_of_everything(daemon, daemon_first):
    def shared_memory():
        return 1024 * int(re.findall(r"Shmem: +(\d+)", Path("/proc/meminfo").read_text())[0])

    code = """
        td = tensord.connect(sys.argv[1]).put("x", {"x": np.broadcast_to(np.uint8(1), 1 << 30)})
        print("stored"), time.sleep(60)
    """
    with python(code, daemon.socket) as client:
        assert client.stdout.readline() == "stored\n"
        with_data = shared_memory()
        for process in (daemon, client) if daemon_first else (client, daemon):
            process.kill()
            process.wait()
    wait_until(lambda: shared_memory() < with_data - 900 * MIB)


@pytest.mark.plain_build
def test_an_idle_daemon_is_small_and_sleeps(store, daemon):
    def figures(field):
        tasks = Path(f"/proc/{daemon.pid}/task").glob("*/status")
        return [int(re.findall(rf"\n{field}:\s+(\d+)", task.read_text())[0]) for task in tasks]

    schedule = Path(f"/proc/{daemon.pid}/schedstat")
    wait_until_steady(lambda: (figures("voluntary_ctxt_switches"), schedule.read_text()), 0.5)
    assert figures("VmRSS")[0] * 1024 < 10e6


def test_keeping_labels_does_not_keep_small_batches_of_images(store):
    td = store.put("x", {"image": np.ones((99, 784), np.uint8), "label": np.arange(99)}, [99])
    before = store.stats()["used_bytes"]
    labels = [td[np.arange(64)]["label"] for _ in range(100)]
    assert store.stats()["used_bytes"] - before == sum(label.nbytes for label in labels)


def test_a_write_that_lacks_room_adds_no_key():
    with tensord.launch(memory="5MiB") as store:
        td = store.put("x", {"x": np.ones((4, MIB), np.uint8)}, [4])
        with pytest.raises(tensord.StoreFull):
            td[1:] = td[:-1].set("new", np.ones(3))
        assert list(store["x"].keys()) == ["x"]
        with pytest.raises(tensord.StoreFull, match="room for a copy of its source"):
            td[:] = {"x": np.zeros((4, MIB), np.uint8)}
        assert td["x"].all()


def test_cycles_through_a_handle_are_collected(torch_store):
    own = tensord.connect(torch_store.socket, "torch")
    own.data = own.tensordict({"x": np.ones(3)})
    td = torch_store.tensordict({"x": np.ones(3)})
    td["x"].owner = td
    del own, td
    gc.collect()
    used_becomes(torch_store, 0)
