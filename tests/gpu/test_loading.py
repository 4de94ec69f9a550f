"""Loaders that deliver to a GPU or to pinned memory, and queues of GPU items."""

import itertools

import gpu_driver
import numpy as np
import pytest
from gpu_driver import DeviceArray, download, is_pinned
from gpu_support import GPU, ROWS, assert_rows, gpu_used, gpu_used_becomes, on_gpu, put_table, table

import tensord
from support import output_of, python, used_becomes


def source_on(store, device):
    return store.put("table", table(), [ROWS], device=device)


@pytest.mark.parametrize("transform", [None, lambda batch: batch], ids=["as is", "transformed"])
@pytest.mark.parametrize("source", ["cpu", GPU])
@pytest.mark.parametrize(
    ("device", "pins"),
    [(None, False), (GPU, False), (GPU, True), ("cpu", False), ("cpu", True), (None, True)],
)
def test_batches_arrive_where_they_are_wanted(store, source, device, pins, transform):
    source_on(store, source)
    loader = store.loader("table", 170, True, device=device, pin_memory=pins, transform=transform)
    batches = list(loader)
    assert sorted(np.concatenate([batch.ids for batch in batches])) == list(range(ROWS))
    for batch in batches:
        assert batch.device == (device or source)
        assert_rows(batch, batch.ids)
        if batch.device == "cpu":
            assert [is_pinned(leaf) for leaf in batch.values()] == [pins] * 2


WITH_WORKERS = """
    from gpu_driver import is_pinned
    from gpu_support import assert_rows
    import operator
    store = tensord.connect(sys.argv[1])
    context = sys.argv[2]
    options = dict(transform=operator.methodcaller("clone"), multiprocessing_context=context)
    for place in (dict(device="cuda:0"), dict(device="cpu", pin_memory=True)):
        for batch in store.loader("table", 100, True, num_workers=2, **options, **place):
            assert_rows(batch, batch.ids)
        print(batch.device, batch.device == "cpu" and is_pinned(batch["wide"]))
"""


@pytest.mark.parametrize(("source", "context"), [("cpu", "fork"), (GPU, "spawn")])
def test_workers_feed_a_gpu(store, source, context):
    source_on(store, source)
    assert output_of(WITH_WORKERS, store.socket, context) == "cuda:0 False\ncpu True"


def test_a_source_may_be_partly_on_the_gpu_and_so_may_weights(store):
    mixed = store.tensordict(table(), [ROWS]).set("wide", put_table(store)["wide"])
    weights = on_gpu(store, np.arange(ROWS) % 2.0)
    batches = list(store.loader(mixed, 200, weights=weights, device=GPU))
    assert len(batches) == 3
    for batch in batches:
        assert (download(batch["id"]) % 2 == 1).all()
        assert_rows(batch, batch.ids)


def test_unbatched_entries_on_a_gpu_are_private_too(store):
    source = store.tensordict({"all": tensord.UnbatchedTensor(np.ones(3))}, [8], device=GPU)
    for transform in (None, lambda batch: batch):
        next(iter(store.loader(source, 2, transform=transform))).fill_("all", 0)
        assert source.cpu()["all"].tolist() == [1] * 3


def test_a_device_that_is_not_there_is_refused_at_once(store):
    source_on(store, "cpu")
    with pytest.raises(tensord.Error, match=f"cuda:{gpu_driver.device_count()}"):
        store.loader("table", device=gpu_driver.device_count())


@pytest.mark.parametrize("source", ["cpu", GPU])
def test_a_write_reaches_the_next_batch(store, source):
    td = source_on(store, source).zero_()
    for step, batch in enumerate(store.loader("table", 32, device=GPU)):
        assert set(download(batch["id"])) == {step // 5}
        if step % 5 == 4:
            td.fill_("id", step // 5 + 1)
    assert step == 15


@pytest.mark.parametrize("source", ["cpu", GPU])
@pytest.mark.parametrize("reader", [0, 1])
def test_an_upload_comes_before_reads_on_any_stream(store, streams, source, reader):
    source_on(store, source)
    streams[0].stall()
    with tensord.stream(streams[0].handle):
        for batch in store.loader("table", 50, shuffle=True, device=GPU):
            assert (download(batch["wide"], streams[reader]) == batch.ids[:, None]).all()


@pytest.mark.parametrize("transform", [None, lambda batch: batch], ids=["as is", "transformed"])
def test_batches_that_pass_through_pinned_memory_arrive_whole(store, transform):
    rows = np.arange(25, dtype=np.uint8)  # the last batch is shorter
    image = rows[:, None].repeat(1 << 20, 1)
    constant = tensord.UnbatchedTensor(np.full(1 << 20, 9, np.uint8))
    data = {"id": rows, "image": image, "inverse": ~image, "constant": constant}
    source = store.tensordict(data, [25]).pin_memory()
    for batch in list(store.loader(source, 2, True, device=GPU, transform=transform)):
        assert (download(batch["image"]) == batch.ids[:, None]).all()
        assert (~download(batch["inverse"]) == batch.ids[:, None]).all()
        assert download(batch["id"]).tolist() == batch.ids.tolist()
        assert (np.asarray(batch.cpu()["constant"]) == 9).all()
    assert np.array_equal(source["image"], image)


def test_a_finished_pass_keeps_no_pinned_memory(store):
    source = store.zeros({"x": np.zeros(1 << 20, np.uint8)}, [6])
    start = store.stats()["used_bytes"]
    batches = iter(store.loader(source, 1, device=GPU))
    assert [int(next(batches).ids[0]) for _ in range(6)] == list(range(6))
    used_becomes(store, start)


@pytest.mark.standin
def test_uploads_do_not_wait_for_the_compute_stream(store):
    # In a new process, where nothing waits for the device to give an earlier test's blocks back.
    code = """
        import ctypes, gpu_driver
        store = tensord.connect(sys.argv[1])
        ran = []
        kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(ran.append)
        with store.reclaiming_paused(), gpu_driver.Stream() as compute:
            gpu_driver.call("cuLaunchHostFunc", ctypes.c_void_p(compute.handle), kernel, None)
            with tensord.stream(compute.handle):
                batches = list(store.loader("table", 128, device="cuda:0"))
            print(len(ran), gpu_driver.library().standin_queued() > len(batches))
            rows = np.concatenate([gpu_driver.download(batch["id"], compute) for batch in batches])
            print(len(ran), rows.tolist() == list(range(512)))
    """
    source_on(store, "cpu")
    assert output_of(code, store.socket) == "0 True\n1 True"


def test_a_pinned_batch_is_not_reused_under_an_unfinished_upload(store, streams):
    source_on(store, "cpu")
    expected = table()["wide"]
    with DeviceArray(np.zeros_like(expected)) as seen:
        streams[0].stall()
        for batch in store.loader("table", 8, pin_memory=True):
            leaf = batch["wide"]
            assert is_pinned(leaf)
            to = seen.address + int(batch.ids[0]) * leaf[0].nbytes
            streams[0].copy(to, leaf.ctypes.data, leaf.nbytes, "HtoD")
        np.testing.assert_array_equal(download(seen, streams[0]), expected)


def test_leaving_early_gives_everything_back(store):
    source_on(store, "cpu")
    loader = store.loader("table", 16, device=GPU)
    for steps in range(6):
        assert len(list(itertools.islice(loader, steps))) == steps
    gpu_used_becomes(store, 0)


def test_gpu_items_survive_their_producer(store):
    code = """
        from gpu_driver import Stream
        store = tensord.connect(sys.argv[1])
        with Stream() as stream, tensord.stream(stream.handle):
            for item in (lambda td: td[[5, 3]], lambda td: td[7:9]):
                stream.stall()
                store["queue"].put(item(store["table"]))
            print(), input()
    """
    td, queue = put_table(store), store.queue("queue")
    with python(code, store.socket) as producer:
        assert producer.stdout.readline() == "\n"
    td.zero_()
    for rows in ([5, 3], [7, 8]):
        item = queue.get()
        assert item.device == GPU
        assert_rows(item, rows)
    with pytest.raises(tensord.Deserted):
        queue.get()


def test_a_gpu_result_is_broadcast_without_a_copy(store):
    queue = store.queue("queue", subscribers=2)
    batch = put_table(store).clone()
    before = gpu_used(store)
    queue.put(batch)
    items = [end.get() for end in (queue, store["queue"])]
    assert gpu_used(store) == before
    for item in items:
        assert_rows(item, slice(None))
