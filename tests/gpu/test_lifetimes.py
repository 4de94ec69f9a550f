"""Device memory outlives the processes that use it, and comes back after them."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gpu_driver
import numpy as np
import pytest
from gpu_driver import download
from gpu_support import GPU, ROWS, assert_rows, gpu_used, gpu_used_becomes, on_gpu, put_table

import tensord
from support import PATIENCE, assert_clean_exit, output_of, python, start_daemon, wait_until

ROUNDS = 10_000


def test_a_consumer_reads_what_a_killed_producer_put(store):
    producer = """
        data = np.frombuffer(np.random.default_rng(1).bytes(3_000_001), np.uint8)
        tensord.connect(sys.argv[1]).put("left", {"x": data}, device="cuda:0")
        print("put")
        input()
    """
    consumer = """
        from gpu_driver import download
        td = tensord.connect(sys.argv[1])["left"]
        print(download(td["x"]).tobytes() == np.random.default_rng(1).bytes(3_000_001))
    """
    with python(producer, store.socket) as process:
        assert process.stdout.readline() == "put\n"
    assert output_of(consumer, store.socket) == "True"


def _send_batch(td, queue):
    queue.put(td[[9, 4]])


def test_handles_cross_processes_and_outlive_the_sender(store):
    context = multiprocessing.get_context("spawn")
    queue = context.SimpleQueue()
    sender = context.Process(target=_send_batch, args=(put_table(store), queue))
    sender.start()
    sender.join(2 * PATIENCE)
    assert sender.exitcode == 0
    batch = queue.get()
    assert batch.device == GPU
    assert_rows(batch, [9, 4])


def test_sharing_needs_no_capability_and_no_right_to_trace(folder):
    powerless = ["setpriv", "--no-new-privs", "--inh-caps=-all"]
    powerless += ["--bounding-set=-all"] * (os.geteuid() == 0)
    start = """
        import ctypes
        assert "CapEff:\\t0000000000000000" in open("/proc/self/status").read()
        ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE: nobody may take its descriptors
        store = tensord.connect(sys.argv[1])
    """
    put = """
        td = store.put("x", {"x": np.arange(1000)}, [1000], device="cuda:0")
        print(td.device), input()
    """
    get = """
        print(store["x"][[999, 3]].cpu()["x"])
    """
    daemon = start_daemon(f"{folder}/s", under=powerless)
    try:
        with python(start + put, daemon.socket, under=powerless) as producer:
            assert producer.stdout.readline() == "cuda:0\n"
            assert output_of(start + get, daemon.socket, under=powerless) == "[999   3]"
    finally:
        assert_clean_exit(daemon)


def test_a_write_shows_in_another_process(store):
    td = put_table(store)
    output_of("td = tensord.connect(sys.argv[1])['table']; td[[0, 1]] = td[[8, 9]]", store.socket)
    assert_rows(td[:3], [8, 9, 2])


@pytest.mark.parametrize("readers", [0, 1, 4])
def test_memory_is_back_after_many_rounds(store, readers):
    reader = """
        store = tensord.connect(sys.argv[1])
        store["ids"][[0]].cpu()  # making a context takes long
        print("ready")
        version = 0
        while True:
            batch = store.get("batch", timeout=60, newer_than=version)
            version, ids = batch.version, batch[[0, 1]].cpu()["id"]
            assert ids[0] == ids[1], ids
    """
    store.put("batch", {"id": np.zeros(2, np.int64)}, [2])
    td = store.put("ids", {"id": np.arange(ROWS)}, [ROWS], device=GPU)
    start = gpu_used(store)
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(python(reader, store.socket)) for _ in range(readers)]
        assert all(process.stdout.readline() == "ready\n" for process in processes)
        for turn in range(ROUNDS):
            store["batch"] = td[[turn % ROWS] * 2]
            if turn == ROUNDS // 2:
                assert all(process.poll() is None for process in processes)
                for process in processes[::2]:
                    process.kill()
        assert all(process.poll() is None for process in processes[1::2])
    del store["batch"]
    gpu_used_becomes(store, start)


def test_a_clients_blocks_are_kept_until_its_process_is_gone(store):
    code = """
        td = tensord.connect(sys.argv[1]).zeros({"x": np.zeros(1000)}, [10], device="cuda:0")
        import contextlib, socket
        for fd in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError), socket.fromfd(fd, socket.AF_UNIX, 1) as copy:
                if copy.getpeername() == sys.argv[1]:
                    copy.shutdown(socket.SHUT_RDWR)
                    print("disconnected")
        input()
    """
    with python(code, store.socket) as process:
        assert process.stdout.readline() == "disconnected\n"
        time.sleep(0.3)
        assert gpu_used(store) >= 80_000
    gpu_used_becomes(store, 0)


def test_a_block_that_is_dropped_after_close_comes_back(store):
    with tensord.connect(store.socket) as other:
        leaf = other.zeros({"x": 0}, [ROWS], device=GPU)["x"]
    assert gpu_used(store) > 0
    assert not download(leaf).any()
    del leaf, other
    gpu_used_becomes(store, 0)


def test_a_leaf_outlives_its_store_and_daemon():
    with tensord.launch(gpu_memory="64MiB") as store:
        leaf = put_table(store)[[3, 2]]["id"]
    assert download(leaf).tolist() == [3, 2]


def test_exit_with_work_in_flight(store):
    put_table(store)
    code = """
        td = tensord.connect(sys.argv[1])["table"]
        kept = td[[1]].cpu().pin_memory(), [td[[n]] for n in range(50)][::2]
    """
    output_of(code, store.socket)


@pytest.mark.standin
@pytest.mark.parametrize("closes", [False, True])
def test_an_idle_client_lets_go_of_every_mapping(store, closes):
    code = """
        import gpu_driver
        from gpu_support import put_table
        from support import wait_until
        store = tensord.connect(sys.argv[1])
        put_table(store)[np.arange(2000) % 7].cpu().pin_memory()
        del store["table"]
        if sys.argv[2] == "True":
            store.close()
        wait_until(lambda: gpu_driver.library().standin_mappings() == 0)
        assert not [link for link in os.scandir("/proc/self/fd") if "-gpu" in os.readlink(link)]
    """
    output_of(code, store.socket, closes)


def descriptors(pid):
    targets = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            targets.append(str(link.readlink()))
    return " ".join(targets)


@pytest.mark.standin
def test_the_daemon_has_no_context_and_returns_idle_memory(store):
    assert_rows(put_table(store)[[1, 2]], [1, 2])
    assert "standin-gpu" in descriptors(store.pid)
    assert "standin-context" in descriptors("self")
    assert "standin-context" not in descriptors(store.pid)
    assert "standin-gpu" not in Path(f"/proc/{store.pid}/maps").read_text()
    del store["table"]
    wait_until(lambda: "standin-gpu" not in descriptors(store.pid), lambda: f"{store.stats()}")


def test_the_example():
    command = [sys.executable, Path(__file__).parents[2] / "examples" / "gpu_batches.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=4 * PATIENCE)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("all correct") == 2


def test_paused_reclaiming_keeps_dropped_blocks_until_it_resumes(store):
    td = put_table(store)
    start = gpu_used(store)
    with store.reclaiming_paused():
        assert_rows(td[[1, 2]], [1, 2])
        time.sleep(0.3)
        assert gpu_used(store) > start
    gpu_used_becomes(store, start)


def test_small_survivors_do_not_take_the_gpu_past_its_budget():
    with tensord.launch(gpu_memory="64MiB") as store:
        survivors = []
        for size in range(40, 56, 2):
            store.zeros({"x": np.uint8(0)}, [size << 20], device=GPU)
            gpu_used_becomes(store, 256 * len(survivors))
            survivors.append(on_gpu(store, np.ones(1)))
            assert store.stats()["gpus"][0]["resident_bytes"] <= 64 << 20


def test_blocks_dropped_after_close_come_back_though_the_daemon_was_stopped(store):
    own = tensord.connect(store.socket)
    td = own.tensordict({"x": np.ones(2)}, [2], device=GPU)
    batches = [td[[0]] for _ in range(8000)]
    own.close()
    os.kill(store.pid, signal.SIGSTOP)
    del td, batches
    time.sleep(1)
    os.kill(store.pid, signal.SIGCONT)
    gpu_used_becomes(store, 0)


def test_pinned_memory_waits_for_an_upload_to_another_gpu(store):
    if gpu_driver.device_count() < 2:
        pytest.skip("needs two GPUs")
    code = """
        import ctypes, gpu_driver
        store, context = tensord.connect(sys.argv[1]), ctypes.c_void_p()
        gpu_driver.library().cuDevicePrimaryCtxRetain(ctypes.byref(context), 1)
        gpu_driver._context = lambda: context
        with gpu_driver.Stream() as stream, gpu_driver.DeviceArray(np.zeros(4096)) as seen:
            batch = store.tensordict({"x": np.full(4096, 7.0)}).pin_memory()
            stream.stall()
            stream.copy(seen.address, batch["x"].ctypes.data, seen.nbytes, "HtoD")
            del batch
            time.sleep(0.1)
            others = [store.tensordict({"x": np.full(4096, -1.0)}) for _ in range(10)]
            values = np.zeros(4096)
            stream.copy(values.ctypes.data, seen.address, seen.nbytes, "DtoH")
            stream.synchronize()
            print(set(values.tolist()))
    """
    assert output_of(code, store.socket) == "{7.0}"


def test_a_forked_child_reads_pinned_memory(store):
    code = """
        pinned = tensord.connect(sys.argv[1]).tensordict({"x": np.ones(4096)}).pin_memory()["x"]
        if not os.fork():
            os._exit(int(pinned.sum() != 4096))
        print(os.wait()[1])
    """
    assert output_of(code, store.socket) == "0"
