"""Replay buffers on a GPU, and host buffers that deliver to one."""

import itertools
import random

import gpu_driver
import numpy as np
import pytest
from gpu_driver import DeviceArray, download, is_pinned
from gpu_support import GPU, ROWS, assert_rows, devices, gpu_used, gpu_used_becomes, on_gpu, table

import tensord
from replay_model import CHOICES, History
from support import MIB, assert_clean_exit, python, start_daemon, wait_until


def filled(store, device, **options):
    buffer = store.replay_buffer("replay", ROWS, device=device, **options)
    buffer.extend(table())
    return buffer


@pytest.mark.parametrize("inputs", ["cpu", GPU])
def test_any_history_gives_what_a_naive_buffer_would(store, inputs):
    rng = random.Random(inputs)  # not hypothesis, which a GPU machine may lack
    for _ in range(60):
        chosen = {key: rng.choice(each) for key, each in CHOICES.items()}
        History(store, chosen, GPU, lambda array: on_gpu(store, array, inputs)).play(40)


def test_samples_and_their_weights_are_on_the_gpu(store):
    buffer = filled(store, GPU, sampler="prioritized", alpha=1, eps=0)
    assert buffer.settings["device"] == GPU
    assert gpu_used(store) >= table()["wide"].nbytes
    buffer.update_priorities(on_gpu(store, np.arange(ROWS)), on_gpu(store, np.arange(ROWS) + 1.0))
    for batch in (buffer.sample(64, beta=1), next(buffer.batches(64, beta=1))):
        assert (batch.device, devices(batch)) == (GPU, {(gpu_driver.DLPACK_CUDA, 0)})
        assert_rows(batch, batch.ids)
        np.testing.assert_allclose(download(batch.weights), 1 / (batch.ids + 1), 1e-6)


@pytest.mark.hardware
def test_sampling_a_large_buffer_does_not_wait_for_the_gpu(store, streams):
    buffer = store.replay_buffer(None, 300, device=GPU)
    buffer.add({"x": np.full(MIB, 7, np.uint8)})
    with tensord.stream(streams[0].handle):
        batches = [buffer.sample(1)]  # the first may load the kernel, which does wait
        with streams[0].held_up():
            batches += [buffer.sample(1) for _ in range(4)]
    assert all((download(batch["x"]) == 7).all() for batch in batches)


def test_masks_priorities_and_other_dtypes_may_be_on_the_gpu(store):
    buffer = store.replay_buffer(None, 8, {"x": np.float32(0), "n": 0}, device=GPU)
    writer, numbers = buffer.writer(3), on_gpu(store, np.arange(3.0))
    writer.add({"x": numbers, "n": numbers}, on_gpu(store, np.arange(3) != 1), numbers)
    with pytest.raises(ValueError, match=r"0\.5 does not fit"):
        writer.add({"x": numbers, "n": on_gpu(store, np.full(3, 0.5))})
    rows = buffer.rows().cpu()
    assert rows["x"].tolist() == rows["n"].tolist() == rows.priorities.tolist() == [0, 2]


@pytest.mark.parametrize("source", ["cpu", GPU])
@pytest.mark.parametrize(
    ("device", "pins"), [(None, False), (GPU, False), (GPU, True), ("cpu", False), (None, True)]
)
def test_batches_arrive_where_they_are_wanted(store, source, device, pins):
    buffer = filled(store, source, sampler="prioritized")
    for batch in list(itertools.islice(buffer.batches(50, device, pins), 8)):
        assert batch.device == (device or source)
        assert_rows(batch, batch.ids)
        if batch.device == "cpu":
            assert [is_pinned(leaf) for leaf in batch.values()] == [pins] * 2
        weights = batch.weights if batch.device == "cpu" else download(batch.weights)
        assert weights.tolist() == [1] * 50


def test_an_add_comes_after_the_work_that_makes_its_input(store, streams):
    buffer = store.replay_buffer(None, 4, {"x": np.zeros(9)}, device=GPU)
    with DeviceArray(np.ones(9)) as ones, DeviceArray(np.zeros(9), streams[0]) as made:
        streams[0].stall()
        streams[0].copy(made.address, ones.address, ones.nbytes)
        with tensord.stream(streams[1].handle):
            buffer.add({"x": made})
        assert buffer.rows().cpu()["x"].tolist() == [[1] * 9]


@pytest.mark.parametrize("frame_stack", [None, {"wide": 3}])
def test_rows_are_not_reused_under_a_stalled_reader(store, streams, frame_stack):
    code = """
        from gpu_support import table
        buffer = tensord.connect(sys.argv[1])["replay"]
        buffer.extend(table())
        print(), input()
        for _ in range(3):
            buffer.extend({key: -values for key, values in table().items()})
        print(len(buffer))
    """
    buffer = store.replay_buffer("replay", ROWS, device=GPU, frame_stack=frame_stack)
    with python(code, store.socket) as writer, tensord.stream(streams[0].handle):
        writer.stdout.readline()
        for _ in range(5):
            streams[0].stall()
        batch = buffer.sample(200)
        assert writer.communicate("\n")[0] == f"{ROWS}\n"
        assert_rows(batch, batch.ids)


def test_a_killed_writer_leaves_whole_rows_and_nothing_else(store):
    code = """
        buffer = tensord.connect(sys.argv[1])["replay"]
        for n in range(10**9):
            buffer.add({"n": n, "obs": np.arange(n, n + 2).repeat(500), "x": np.full(999, n)})
            print(n)
    """
    for wanted in (1, 30, 100):
        buffer = store.replay_buffer("replay", 64, device=GPU, frame_stack={"obs": 2})
        with python(code, store.socket) as writer:
            for _ in range(wanted):
                writer.stdout.readline()
            writer.kill()
            returned = wanted + len(writer.stdout.readlines())
        wait_until(lambda buffer=buffer: buffer.stats()["writers"] == 0)
        rows = buffer.rows().cpu()
        assert rows.ids[-1] + 1 - returned in (0, 1)
        assert (rows["x"] == rows.ids[:, None]).all()
        assert (rows["obs"] == rows.ids[:, None] + np.arange(2).repeat(500)).all()
        del store["replay"], buffer, rows
        gpu_used_becomes(store, 0)


def test_memory_stays_bounded_and_comes_back(store):
    buffer = filled(store, GPU)
    for _ in range(30):
        buffer.sample(ROWS).cpu()
        buffer.extend(table())
    assert buffer.stats()["bytes"] < 8 * table()["wide"].nbytes
    batch = buffer.sample(4)
    del store["replay"], buffer
    wait_until(lambda: gpu_used(store) < MIB // 8)
    assert_rows(batch, batch.ids % ROWS)
    del batch
    gpu_used_becomes(store, 0)


def test_what_cannot_be_had_is_refused_when_it_is_made(store):
    with pytest.raises(tensord.StoreFull, match="does not fit"):
        store.replay_buffer("replay", 2000, {"x": np.zeros(MIB, np.uint8)}, device=GPU)
    with pytest.raises(tensord.Error, match=f"cuda:{gpu_driver.device_count()}"):
        store.replay_buffer("replay", device=gpu_driver.device_count())
    assert (store.keys(), gpu_used(store)) == ([], 0)
    store.replay_buffer("replay")
    with pytest.raises(ValueError, match="another device"):
        store.replay_buffer("replay", device=GPU, exist_ok=True)


def test_a_full_gpu_costs_rows_and_leaves_room_to_sample(folder):
    daemon = start_daemon(f"{folder}/s", "--memory", "64MiB", "--gpu-memory", "32MiB")
    try:
        with tensord.connect(daemon.socket, "numpy") as store:
            buffer = store.replay_buffer(None, 250, device=GPU, frame_stack={"obs": 4})
            for number in range(300):
                buffer.add({"obs": np.arange(4 * number, 4 * number + 4).repeat(8000)})
            stats, batch = buffer.stats(), buffer.sample(4).cpu()
    finally:
        assert_clean_exit(daemon)
    assert 50 < stats["length"] == 300 - stats["evicted_early"] < 250
    assert (batch["obs"] == 4 * batch.ids[:, None] + np.arange(4).repeat(8000)).all()
