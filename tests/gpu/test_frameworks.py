"""torch, CuPy and jax, which cannot run on the stand-in."""

import os
import time

import numpy as np
import pytest
from gpu_support import GPU, ROWS, assert_rows, put_table, table

import tensord
from support import output_of

pytestmark = pytest.mark.hardware

PICKED = [400, 7, 123]
CYCLES = 400_000_000  # about 200 ms


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    return torch


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def test_torch_leaves_are_the_stores_memory(torch, torch_store):
    td = put_table(torch_store)
    assert td.device == td["wide"].device == torch.device(GPU)
    assert td["wide"].data_ptr() == td.leaf("wide").data_ptr
    td["id"].add_(1)
    assert td[PICKED]["id"].tolist() == [row + 1 for row in PICKED]
    assert td[::2]["wide"].stride() == (600, 1)
    assert td[:0]["wide"].shape == (0, 300)


def test_torch_sources_indices_and_masks(torch, torch_store):
    names = "bool uint8 int16 int64 float16 bfloat16 float32 float64 complex64".split()
    base = torch.rand(7, 100, 5, device=GPU) * 2
    data = {name: base.to(getattr(torch, name)).transpose(0, 1) for name in names}
    td = torch_store.put("data", data, [100], device=torch.device(GPU))
    rows = torch.randint(100, (33,), device=GPU)
    mask = torch.rand(100, device=GPU) < 0.5
    for index in (rows, rows.cpu(), mask, mask.cpu(), rows[0], slice(3, 50, 4)):
        picked = td[index]
        assert all(torch.equal(picked[name], data[name][index]) for name in names)
    assert torch.equal(td.masked_select(mask[:, None])["int64"], data["int64"][mask])
    td[:50] = {name: base.transpose(0, 1)[50:] for name in names}
    assert all(torch.equal(td[name][:50], data[name][50:]) for name in names)
    assert torch.equal(torch.stack([td, td])["int64"], torch.stack([td["int64"]] * 2))


def test_torchs_current_stream_is_the_default(torch, torch_store):
    td = put_table(torch_store)
    ids = td["id"]
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    ids.clone().add_(1)  # loading a kernel may wait for the whole device
    torch.cuda.synchronize()
    with torch.cuda.stream(first):
        torch.cuda._sleep(CYCLES)
        ids.add_(1000)
        batch = td[PICKED]
    with torch.cuda.stream(second):
        assert batch["id"].tolist() == [row + 1000 for row in PICKED]


def test_a_dropped_tensor_is_not_reused_under_a_torch_kernel(torch, torch_store):
    td = put_table(torch_store)
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        leaf = td[PICKED]["id"]
        torch.cuda._sleep(CYCLES)
        seen = leaf.clone()
    del leaf
    kept = [td[[0, 0, 0]] for _ in range(100)]
    torch.cuda.synchronize()
    assert seen.tolist() == PICKED
    del kept


def test_a_graph_is_captured_while_batches_are_dropped(torch, torch_store):
    td = put_table(torch_store)
    batches, graph = [td[[row]] for row in range(20)], torch.cuda.CUDAGraph()
    ids = td["id"]
    with torch_store.reclaiming_paused(), torch.cuda.graph(graph):
        while batches:
            del batches[0]
            time.sleep(0.002)  # time enough to be reclaimed, were it not paused
        total = ids.sum()
    td["id"].fill_(2)
    graph.replay()
    assert total.item() == 2 * ROWS


def test_readonly_leaves_reach_torch_as_copies(torch, torch_store):
    td = put_table(torch_store)
    torch_store.get("table", readonly=True)["id"].zero_()
    assert td["id"].tolist() == list(range(ROWS))


def test_torch_sees_pinned_leaves(torch, torch_store):
    torch.zeros(1, device=GPU)  # before this, torch calls nothing pinned
    pinned = torch_store.tensordict(table(), [ROWS]).pin_memory()
    assert pinned["wide"].is_pinned()
    assert torch.equal(pinned["wide"].to(GPU, non_blocking=True).cpu(), pinned["wide"])


def test_as_tensordict(torch, torch_store):
    pytest.importorskip("tensordict")
    td = put_table(torch_store)
    real = td.as_tensordict()
    assert real["wide"].data_ptr() == td["wide"].data_ptr()
    assert torch_store.tensordict(real[PICKED])["id"].tolist() == PICKED


@pytest.mark.parametrize(("producer", "consumer"), [(True, False), (False, True), (True, True)])
def test_expandable_segments(torch, store, producer, consumer):
    def run(code, expandable):
        setting = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
        start = "import torch; store = tensord.connect(sys.argv[1], 'torch'); "
        return output_of(start + code, store.socket, env=os.environ | setting)

    run("store.put('x', {'x': torch.arange(10**6, device='cuda')})", producer)
    assert run("print((store['x']['x'] * 2).sum().item())", consumer) == str(10**6 * (10**6 - 1))


def test_cupy_shares_memory_both_ways(cupy, store):
    td = store.put("table", {key: cupy.asarray(v) for key, v in table().items()}, [ROWS])
    assert td.device == GPU
    assert_rows(td[cupy.asarray(PICKED)], PICKED)
    ids = cupy.from_dlpack(td["id"])
    assert ids.data.ptr == td["id"].data_ptr
    assert_rows(td[ids < 3], [0, 1, 2])
    ids += 1
    assert td.cpu()["id"].tolist() == list(range(1, ROWS + 1))


def test_cupy_streams(cupy, store, streams):
    td = put_table(store)
    streams[0].stall()
    with tensord.stream(streams[0].handle):
        batch = td[PICKED]
    with cupy.cuda.Stream(non_blocking=True):
        assert cupy.from_dlpack(batch["id"]).get().tolist() == PICKED


def test_cupys_current_stream_is_the_default(cupy, store):
    # In a process without torch, whose stream would count too.
    code = """
        import cupy, gpu_driver
        td = tensord.connect(sys.argv[1])["table"]
        with cupy.cuda.Stream(non_blocking=True) as current:
            ids = cupy.from_dlpack(td["id"])
            ids += 1
            stream = gpu_driver.Stream()
            stream.handle = current.ptr
            stream.stall()
            ids += 1
            print(td[[5]].cpu()["id"][0])
    """
    put_table(store)
    assert output_of(code, store.socket) == "7"


def test_jax(store):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this jax has no CUDA")
    wide = table()["wide"]
    with tensord.connect(store.socket, "jax") as jax_store:
        td = jax_store.put("data", {"x": jax.numpy.asarray(wide)}, [ROWS], device=GPU)
        assert td["x"].unsafe_buffer_pointer() == td.leaf("x").data_ptr
        for index in (jax.numpy.asarray(PICKED), slice(1, None, 2), slice(1, None)):
            leaf = td[index]["x"]
            assert {device.platform for device in leaf.devices()} == {"gpu"}
            rows = index if isinstance(index, slice) else PICKED
            np.testing.assert_array_equal(np.asarray(leaf), wide[rows])
