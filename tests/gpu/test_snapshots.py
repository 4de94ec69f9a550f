"""Snapshots of data that is on a GPU, and of data that is to go there."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gpu_support import GPU, contents, devices, gpu_used, put_table, table

import tensord
from support import DAEMON, MIB, PATIENCE, output_of

PLACES = [(GPU, None), (GPU, "cpu"), (GPU, GPU), ("cpu", GPU)]
places = pytest.mark.parametrize(("source", "target"), PLACES)


@pytest.fixture
def path(folder):
    return Path(folder, "saved.tensord")


def reloaded(store, data, path, **options):
    store.save(data, path)
    return store.load("loaded", path, **options)


@places
def test_tensordicts_and_their_views(store, path, source, target):
    leaves = {"x": np.arange(6 * MIB // 2, dtype=np.int32).reshape(6, 8, -1)}
    leaves |= {"in": {"none": np.zeros((6, 8, 0))}, "scale": tensord.UnbatchedTensor(np.ones(3))}
    td = store.put("data", leaves, [6, 8], device=source)
    lazy = tensord.lazy_stack([td[0], td[2].exclude("in")], 0)
    for view in (td, td[1::2, 1:], td.permute(1, 0), td[:1].expand(2, 8), td[:0], lazy):
        loaded = reloaded(store, view, path, device=target)
        assert loaded.device == (target or source)
        assert contents(loaded.cpu()) == contents(view.cpu())


@places
def test_a_tensordict_without_leaves(store, path, source, target):
    td = store.put("data", {}, [3], device=source)
    assert reloaded(store, td, path, device=target).device == (target or source)


def test_each_leaf_goes_back_to_its_own_device(store, path):
    td = put_table(store)
    td["host"] = store.tensordict({"x": table()["id"]})["x"]
    loaded = reloaded(store, "table", path)
    assert {key: devices(leaf) for key, leaf in loaded.items()} == {
        key: devices(leaf) for key, leaf in td.items()
    }
    assert contents(loaded.cpu()) == contents(td.cpu())
    assert list(store.load(None, path, keys=["wide"]).keys()) == ["wide"]


@places
def test_queues(store, path, source, target):
    queue = store.queue("queue")
    for number in range(3):
        queue.put(store.tensordict({"x": np.full(5, number)}, device=source))
    queue.finish()
    items = list(reloaded(store, queue, path, device=target))
    assert [item.device for item in items] == [target or source] * 3
    assert [item.cpu()["x"].tolist() for item in items] == [[number] * 5 for number in range(3)]


def add_steps(buffer, numbers):
    for number in numbers:
        obs = np.arange(number, number + 2)[:, None].repeat(700, 1)
        step = {"obs": obs, "reward": np.float32(number), "done": np.array(number % 3 == 2)}
        buffer.add(step, priority=1 + number % 5)


@places
@pytest.mark.parametrize("steps", [0, 150], ids=["not sized", "wrapped and grown"])
def test_replay_buffers(store, path, source, target, steps):
    options = {"sampler": "prioritized", "frame_stack": {"obs": 2}, "n_step": 2}
    buffer = store.replay_buffer("buffer", 100, device=source, **options)
    add_steps(buffer, range(steps))
    loaded = reloaded(store, buffer, path, device=target)
    assert loaded.settings["device"] == (target or source)
    for _ in range(2 if steps else 0):
        ours, theirs = (each.sample(9, length=4, pad=True) for each in (loaded, buffer))
        assert ours.device == (target or source)
        assert contents(ours.cpu()) == contents(theirs.cpu())
    for each in (buffer, loaded):
        add_steps(each, range(steps, steps + 60))
    assert contents(loaded.rows().cpu()) == contents(buffer.rows().cpu())
    assert loaded.rows().priorities.tolist() == buffer.rows().priorities.tolist()


def test_a_process_without_a_gpu_is_told_what_to_pass(store, path):
    sized = store.replay_buffer("sized", 9, device=GPU)
    add_steps(sized, range(2))
    kinds = [put_table(store), sized, store.replay_buffer("not sized", 9, device=GPU)]
    paths = [path.with_stem(str(at)) for at in range(len(kinds))]
    for data, own in zip(kinds, paths, strict=True):
        store.save(data, own)
    code = """
        store = tensord.launch()
        for path in sys.argv[1:]:
            try:
                store.load(None, path)
            except RuntimeError as error:
                print('device="cpu"' in str(error), len(store.load(None, path, device="cpu")))
    """
    output = output_of(code, *paths, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert output.splitlines() == ["True 512", "True 2", "True 0"]


def test_a_full_gpu_refuses_cleanly(store, path):
    store.save(store.tensordict({str(n): np.zeros(MIB) for n in range(3)}), path)
    with tensord.launch(gpu_memory="16MiB") as small:
        with pytest.raises(tensord.StoreFull, match="saved"):
            small.load("loaded", path, device=GPU)
        assert (small.keys(), gpu_used(small)) == ([], 0)


def test_a_save_on_a_full_gpu_does_not_cost_the_buffer_its_rows():
    """The saver is a bare client, which stays between `freeze` and its end."""
    protocol = pytest.importorskip("test_protocol")
    row = {"x": np.zeros(MIB // 8, np.uint8)}
    with tensord.launch(gpu_memory="16MiB") as store:
        buffer = store.replay_buffer("buffer", 100, device=GPU)
        for _ in range(100):
            buffer.add(row)
        with protocol.Client(store.socket) as saver:
            saver.call("freeze", saver.call("get", "buffer", False, 0, False)[0], None)
            with pytest.raises(tensord.StoreFull):
                list(map(buffer.add, [row] * 100))
            assert len(buffer) == 100


def test_the_state_folder_keeps_only_host_data(folder):
    socket = os.path.join(folder, "s")

    def run(action):
        command = [DAEMON, "--socket", socket, "--state-dir", Path(folder, "state")]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
            try:
                assert any("listening" in line for line in daemon.stderr)
                with tensord.connect(socket) as store:
                    result = action(store)
            finally:
                daemon.terminate()
            log = daemon.communicate(timeout=PATIENCE)[1]
        assert daemon.returncode == 0, log
        return result, log

    run(lambda store: [store.put(name, table()).numel() for name in ("host", "table")])
    assert "not saved" in run(lambda store: put_table(store).numel())[1]
    assert run(tensord.Store.keys)[0] == ["host"]
