"""Each way to lack a GPU gives a clear error, and leaves host data working."""

import os
import textwrap
from pathlib import Path

import numpy as np
import pytest
from gpu_support import GPU, ROWS, assert_rows, gpu_used_becomes, put_table, table

import tensord
from support import MIB, output_of

HOST_WORKS = """
host = store.tensordict({"x": np.arange(5)}, [5])
assert tensord.stack([host[[4, 1]]] * 2)["x"].tolist() == [[4, 1], [4, 1]]
"""

ATTEMPTS = """
for attempt in (
    lambda: store.put("new", {"x": np.zeros(3)}, device="cuda:0"),
    lambda: store.tensordict({"x": np.zeros(3)}).cuda(),
    lambda: store["table"].cpu(),
    lambda: store["table"][[1, 2]],
):
    try:
        attempt()
    except tensord.Error as error:
        assert isinstance(error, RuntimeError), repr(error)
        print(error)
    else:
        raise AssertionError("no error")
assert "new" not in store
"""

CONNECT = "store = tensord.connect(sys.argv[1])\n"


def errors_with(store, **variables):
    put_table(store)
    code = CONNECT + ATTEMPTS + HOST_WORKS
    return output_of(code, store.socket, env=os.environ | variables).splitlines()


def test_no_driver(store, folder):
    Path(folder, "libcuda.so.1").touch()  # the loader stops at the first file of that name
    path = os.pathsep.join([folder, os.getenv("LD_LIBRARY_PATH", folder)])
    assert all("driver" in error for error in errors_with(store, LD_LIBRARY_PATH=path))


def test_hidden_gpu(store):
    errors = errors_with(store, CUDA_VISIBLE_DEVICES="")
    assert all("CUDA" in error or "GPU" in error for error in errors)


def test_a_gpu_that_is_hidden_from_the_daemon(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        store = tensord.launch()
    with store:
        with pytest.raises(tensord.Error, match=r"CUDA|GPU"):
            put_table(store)
        assert_rows(store.tensordict(table(), [ROWS])[[1]], [1])


@pytest.mark.parametrize("device", ["cuda:63", "cuda:-1", "cuda:x", "mps"])
def test_no_such_device(store, device):
    with pytest.raises(tensord.Error):
        store.tensordict(table(), [ROWS], device=device)


@pytest.mark.standin
def test_devices_match_by_uuid(store):
    put_table(store)
    code = """
        td = tensord.connect(sys.argv[1])["table"]
        print(td.device, td["id"].__dlpack_device__()[1], td[[7]].cpu()["id"][0])
        td.store.put("theirs", td[:2], device="cuda:0")
    """
    reordered = os.environ | {"CUDA_VISIBLE_DEVICES": "1,0"}
    assert output_of(code, store.socket, env=reordered) == "cuda:1 1 7"
    assert store["theirs"].device == "cuda:1"
    assert_rows(store["theirs"], [0, 1])

    code = """
        store = tensord.connect(sys.argv[1])
        print(store["theirs"].device)
        try:
            store["table"].cpu()
        except tensord.Error as error:
            print(error)
    """
    only_second = os.environ | {"CUDA_VISIBLE_DEVICES": "1"}
    device, error = output_of(code, store.socket, env=only_second).splitlines()
    assert device == "cuda:0"
    assert "GPU" in error


def in_a_child(code):
    return (
        "if not os.fork():\n"
        + textwrap.indent(code + "os._exit(0)\n", "    ")
        + "assert os.wait()[1] == 0\n"
    )


@pytest.mark.parametrize(
    "start", ["held = store['table'][[1, 2]]", "import gpu_driver; gpu_driver.library()"]
)
def test_a_child_forked_after_cuda_started(store, start):
    put_table(store)
    child = in_a_child("held = None\n" + ATTEMPTS + HOST_WORKS)
    parent = "assert store['table'][[3]].cpu()['id'][0] == 3\n"
    errors = output_of(f"{CONNECT}{start}\n{child}{parent}", store.socket).splitlines()
    assert all("fork" in error for error in errors)


def test_a_child_cannot_use_an_inherited_device_handle(store):
    put_table(store)
    child = """
for attempt in (held.cpu, held.clone, held.zero_, lambda: held["id"].__dlpack__()):
    try:
        attempt()
    except (tensord.Error, BufferError) as error:
        print(error)
del attempt, held
"""
    code = f"{CONNECT}held = store['table'][[1, 2]]\n{in_a_child(child + HOST_WORKS)}"
    errors = output_of(code + "assert held.cpu()['id'].tolist() == [1, 2]", store.socket)
    assert ["fork" in error for error in errors.splitlines()] == [True] * 4


def test_a_child_forked_before_cuda_started(store):
    put_table(store)
    use = "print(store['table'][[3]].cpu()['id'][0])\n"
    assert output_of(CONNECT + HOST_WORKS + in_a_child(use) + use, store.socket) == "3\n3"


def fill_and_recover(store):
    row = {"x": np.zeros(MIB, np.uint8)}
    held = store.zeros(row, [40], device=GPU)
    with pytest.raises(tensord.StoreFull, match="GPU"):
        store.put("more", held)
    assert "more" not in store
    assert not store.zeros(row, [40])["x"].any()
    del held
    # At once: the dropped block may still be on its way back.
    assert store.zeros(row, [40], device=GPU).device == GPU
    gpu_used_becomes(store, 0)


def test_past_the_budget():
    with tensord.launch(memory="256MiB", gpu_memory="64MiB") as store:
        fill_and_recover(store)
        (gpu,) = store.stats()["gpus"]
        assert gpu["resident_bytes"] <= gpu["limit_bytes"] == 64 * MIB


def test_the_whole_budget_and_one_byte_more():
    with tensord.launch(memory="256MiB", gpu_memory="64MiB") as store:
        with pytest.raises(tensord.StoreFull, match=r"64\.0 MiB free of 64\.0 MiB"):
            store.zeros({"x": np.uint8(0)}, [64 * MIB + 1], device=GPU)
        whole = store.zeros({"x": np.uint8(0)}, [64 * MIB], device=GPU)
        assert whole[-1:].cpu()["x"] == 0
        with pytest.raises(tensord.StoreFull, match="GPU is full"):
            whole[:1].clone()


@pytest.mark.standin
def test_a_gpu_that_others_have_filled(monkeypatch):
    monkeypatch.setenv("STANDIN_FREE", str(64 * MIB))
    with tensord.launch(memory="256MiB") as store:
        fill_and_recover(store)


@pytest.mark.standin
def test_the_default_budget_is_half_of_the_gpu(monkeypatch):
    monkeypatch.setenv("STANDIN_TOTAL", str(200 * MIB))
    with tensord.launch() as store:
        put_table(store)
        assert store.stats()["gpus"][0]["limit_bytes"] == 100 * MIB


def test_host_data_never_loads_the_driver(store):
    check = """
store.stats(), store.keys(), host.cpu(), host.device, repr(host)
assert "libcuda" not in open("/proc/self/maps").read()
"""
    output_of(CONNECT + HOST_WORKS + check, store.socket)
    assert "libcuda" not in Path(f"/proc/{store.pid}/maps").read_text()
    put_table(store)
    output_of(CONNECT + HOST_WORKS + check, store.socket)


def test_ctrl_c_while_the_stream_is_looked_up_is_not_lost(store, monkeypatch):
    table_on_gpu = put_table(store)
    interrupts = [KeyboardInterrupt]

    def look_up(ordinal):
        if interrupts:
            raise interrupts.pop()
        return 0

    monkeypatch.setattr("tensord._devices.torch_stream", look_up)
    with pytest.raises(KeyboardInterrupt):
        [table_on_gpu[[1, 2]] for _ in range(2)]
    assert_rows(table_on_gpu[[1, 2]], [1, 2])
