"""Names, attached handles, and handles that travel between processes."""

import io
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import tensord
from support import assert_clean_exit, output_of, python, start_daemon, used_becomes, wait_until


def test_names(store):
    for name in ("b", "", "größe/😀"):
        store.put(name, {"x": np.arange(3)}, 3)
    assert store.keys() == list(store) == ["", "b", "größe/😀"]
    assert ("b" in store, "c" in store, store.get("c")) == (True, False, None)
    batch = store["b"][[2, 0]]
    used = store.stats()["used_bytes"]
    store["c"] = batch
    assert store.stats()["used_bytes"] == used
    batch["x"][0] = 7
    assert store["c"]["x"].tolist() == [7, 0]


def test_attached_handles_follow_key_changes_until_the_name_moves_on(store):
    writer = store.put("x", {"a": np.zeros(2), "n": {"b": np.zeros(2)}}, [2])
    reader = tensord.connect(store.socket)["x"]
    nested, view, array = reader["n"], reader[:1], reader["a"]
    writer["n"]["c"] = np.ones(2)
    writer.rename_key_(("n", "b"), "b")
    assert list(nested.keys()) == ["c"]
    assert list(reader.keys()) == ["a", "n", "b"]
    assert reader["a"] is array
    assert list(view["n"].keys()) == ["b"]
    del nested["c"]
    assert ("n", "c") not in writer
    store.put("x", {"other": 1})
    assert list(reader.keys()) == ["a", "n", "b"]
    writer["late"] = np.ones(2)
    assert list(store["x"].keys()) == ["other"]


def test_a_deleted_key_frees_its_memory(store):
    td = store.put("x", {"large": np.ones(1 << 17), "small": 1})
    td["large"].sum()
    del td["large"]
    assert store.stats()["used_bytes"] == 256


def test_racing_edits_and_racing_first_writes_lose_nothing(store):
    td = store.put("x", {}, [4, 50])
    code = """
        td, rank = tensord.connect(sys.argv[1])["x"], int(sys.argv[2])
        print("ready"), sys.stdin.readline()
        for n in range(50):
            td[rank] = {f"shared{n}": np.full(50, rank + 1)}
            td["own", f"{rank}.{n}"] = np.zeros((4, 50))
    """
    with ExitStack() as stack:
        ranks = [stack.enter_context(python(code, store.socket, rank)) for rank in range(4)]
        assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 4
        for rank in ranks:
            print(file=rank.stdin, flush=True)
        assert [rank.wait(100) for rank in ranks] == [0] * 4
    assert len(td["own"].keys()) == 200
    assert all(td[f"shared{n}"][:, 0].tolist() == [1, 2, 3, 4] for n in range(50))


def test_an_actor_follows_a_learner(store):
    learner = tensord.connect(store.socket)
    with pytest.raises(tensord.Timeout, match='waiting for "weights"'):
        store.get("weights", timeout=0.01)
    weights = learner.put("weights", {"w": np.zeros(2)})
    seen = store.get("weights", timeout=0)
    assert store.get("weights", newer_than=seen.version) is None
    changes = [
        lambda: weights.update_({"w": np.ones(2)}),
        lambda: weights.set("w", np.full(2, 2.0)),
        lambda: learner.put("weights", {"w": np.full(2, 3.0)}),
    ]
    with ThreadPoolExecutor(1) as pool:
        for value, change in enumerate(changes, 1):
            newer = pool.submit(store.get, "weights", newer_than=seen.version, timeout=100)
            change()
            seen = newer.result()
            assert seen["w"][0] == value


def test_get_or_create_loads_once_and_survives_a_dead_loader(store):
    code = """
        def load():
            print("loading"), sys.stdin.readline()
            return {"x": os.getpid()}
        print("connected")
        print(tensord.connect(sys.argv[1]).get_or_create("data", load)["x"])
    """
    with ExitStack() as stack:
        first = stack.enter_context(python(code, store.socket))
        assert [first.stdout.readline() for _ in range(2)] == ["connected\n", "loading\n"]
        with pytest.raises(tensord.Timeout):
            store.get_or_create("data", dict, timeout=0.01)
        others = [stack.enter_context(python(code, store.socket)) for _ in range(4)]
        for other in others:
            other.stdout.readline()
            print(file=other.stdin, flush=True)
        first.kill()
        lines = [line for other in others for line in other.stdout.read().split()]
    assert sorted(lines) == [str(store["data"]["x"])] * 4 + ["loading"]


def test_get_or_create_with_tags_failures_and_handles(store):
    with pytest.raises(ZeroDivisionError):
        store.get_or_create("data", lambda: 1 / 0)
    made = store.tensordict({"x": np.arange(3)}, [3])
    td = store.get_or_create("data", lambda: made, tag="v1")
    assert np.shares_memory(td["x"], made["x"])
    assert store.get_or_create("data", dict, tag="v1").batch_size == (3,)
    assert store.get_or_create("data", lambda: {"y": 1}, tag="v2")["y"] == 1


SENDER = """
import multiprocessing, sys
import numpy as np
import tensord

def work(store, attached, view, queue):
    attached["added"] = np.ones(4)
    view["x"][:] = 9
    with store:
        queue.put(store.tensordict({"y": np.arange(3)}, [3])[[2]])

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[2])
    store = tensord.connect(sys.argv[1])
    td = store.put("x", {"x": np.zeros(4), "n": {}}, [4])
    queue = context.Queue()
    child = context.Process(target=work, args=(store, td["n"], td[2:], queue))
    child.start()
    child.join()  # so the sender has exited before its handle is received
    print(queue.get(timeout=30)["y"], td["x"], ("n", "added") in td)
"""


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_multiprocessing_passes_handles_by_reference(store, tmp_path, method):
    script = tmp_path / "send.py"
    script.write_text(SENDER)
    code = "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    assert output_of(code, script, store.socket, method) == "[2] [0. 0. 9. 9.] True"


def test_a_ticket_is_small_single_use_and_counted(store):
    td = store.tensordict({f"key{n}": np.ones(1 << 14) for n in range(100)}, [1 << 14])
    message = bytes(ForkingPickler.dumps(td[5:]))
    assert len(message) < 300
    del td
    assert (store.stats()["tickets"], store.stats()["ticket_bytes"]) == (1, 100 << 17)
    assert pickle.loads(message)["key99"].sum() == (1 << 14) - 5
    with pytest.raises(tensord.Error, match="received once already"):
        pickle.loads(message)["key0"]
    used_becomes(store, 0)


def test_read_only_survives_the_journey(store):
    store.put("x", {"n": {"x": np.zeros(2)}}, [2])
    reader = store.get("x", readonly=True)
    for sent in (reader, reader["n"], reader[1:]):
        with pytest.raises(tensord.Error, match="read-only"):
            pickle.loads(ForkingPickler.dumps(sent)).zero_()


def test_plain_pickle_refuses_a_handle_but_takes_a_store(store):
    td = store.put("x", {"x": 1})
    for save in (pickle.dumps, lambda td: torch.save(td, io.BytesIO())):
        with pytest.raises(tensord.Error, match=r"as_tensordict\(\)"):
            save(td)
    assert pickle.loads(pickle.dumps(store))["x"]["x"] == 1


def test_handles_of_two_connections_and_two_daemons_mix(store):
    ours = store.tensordict({"x": np.zeros(2)}, [2])
    sibling = tensord.connect(store.socket).tensordict({"x": np.ones(2)}, [2])
    with tensord.launch() as other:
        foreign = other.tensordict({"x": np.full(2, 2.0)}, [2])
        assert tensord.cat([ours, sibling, foreign])["x"].tolist() == [0, 0, 1, 1, 2, 2]
        store["sibling"], store["foreign"] = sibling, foreign
        sibling["x"][:] = foreign["x"][:] = 5
    assert (store["sibling"]["x"][0], store["foreign"]["x"][0]) == (5, 2)


def test_a_ticket_expires_only_if_it_alone_keeps_its_data(folder):
    daemon = start_daemon(f"{folder}/brief", "--ticket-seconds", "1")
    with tensord.connect(daemon.socket) as store:
        held = store.tensordict({"x": np.arange(3)}, [3])
        lasting, lapsing = (bytes(ForkingPickler.dumps(td)) for td in (held[1:], held.clone()))
        wait_until(lambda: store.stats()["tickets"] == 1)
        assert store.stats()["used_bytes"] == 256
        assert pickle.loads(lasting)["x"].tolist() == [1, 2]
        undelivered = pickle.loads(lapsing)  # raising here would hang a pool
        with pytest.raises(tensord.Error, match="more than 1 seconds ago"):
            undelivered["x"]
    assert_clean_exit(daemon)


def test_a_torch_leaf_travels_by_reference_and_stays_in_the_store(torch_store):
    td = torch_store.put("x", {"x": torch.zeros(1000, 100)}, [1000])
    for sent in (td["x"][1], torch.nn.Parameter(td["x"][1])):
        message = ForkingPickler.dumps(sent)
        received = pickle.loads(message)
        assert len(message) < 300
        assert (type(received), received.requires_grad) == (type(sent), sent.requires_grad)
        received.data += 1
    td[2] = 5
    assert td["x"][:3, 0].tolist() == torch_store["x"]["x"][:3, 0].tolist() == [0, 2, 5]


def test_dataloader_workers_follow_the_store(store, tmp_path):
    code = """
        import torch
        td = tensord.connect(sys.argv[1], "torch").put("x", {"x": torch.zeros(8)}, [8])
        options = dict(num_workers=2, persistent_workers=True, multiprocessing_context="fork")
        batches = torch.utils.data.DataLoader(td, 4, collate_fn=lambda batch: batch, **options)
        rows = torch.utils.data.DataLoader(td["x"], None, **options)
        for epoch in range(2):
            td[:] = epoch
            print([int(batch["x"].sum()) for batch in batches], int(sum(rows)))
    """
    assert output_of(code, store.socket) == "[0, 0] 0\n[4, 4] 8"


def test_what_is_read_only_is_copied_when_it_is_kept(store):
    td = store.put("x", {"x": np.ones(2)}, [2])
    reader = store.get("x", readonly=True)
    store["alias"] = reader
    other = store.tensordict({}, [2]).set("x", reader["x"]).update({"n": reader})
    assert not store["alias"].zero_()["x"].any()
    assert not other.zero_()["n", "x"].any()
    assert td["x"].all()


def test_handles_arrive_while_another_thread_connects(store):
    code = """
        import pickle, threading
        from multiprocessing.reduction import ForkingPickler
        stores = [tensord.connect(sys.argv[1]) for _ in range(100)]
        td = stores[0].tensordict({"x": 1})
        connect = lambda: [tensord.connect(sys.argv[1]).close() for _ in range(300)]
        thread = threading.Thread(target=connect)
        sys.setswitchinterval(1e-6)
        thread.start()
        seen = {1}
        while thread.is_alive():
            seen.add(int(pickle.loads(ForkingPickler.dumps(td))["x"]))
        print(seen)
    """
    assert output_of(code, store.socket) == "{1}"
