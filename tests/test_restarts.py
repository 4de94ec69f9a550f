"""A daemon with --state-dir, stopped and started again."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest

import tensord
from support import DAEMON, MIB, PATIENCE, python, wait_until


class Restartable:
    def __init__(self, folder):
        self.socket, self.state = os.path.join(folder, "s"), Path(folder, "the state")
        self.process = self.store = None

    def command(self, *options):
        return [DAEMON, "--socket", self.socket, "--state-dir", self.state, *options]

    def start(self, *options):
        self.process = subprocess.Popen(self.command(*options), stderr=subprocess.PIPE, text=True)
        log = ""
        while "listening" not in log:
            line = self.process.stderr.readline()
            assert line, log
            log += line
        self.store = tensord.connect(self.socket)
        return self.store

    def stop(self, number=signal.SIGTERM, status=0):
        process, self.process = self.process, None
        process.send_signal(number)
        _, log = process.communicate(timeout=PATIENCE)
        assert process.returncode == status, log
        assert "Sanitizer" not in log
        return log

    def restart(self, *options):
        self.stop()
        return self.start(*options)

    def crash(self):
        self.stop(signal.SIGKILL, -signal.SIGKILL)

    def refusal(self, *options):
        """Why it does not start, which must change no file."""
        before = {file: file.read_bytes() for file in self.state.iterdir()}
        ended = subprocess.run(self.command(*options), capture_output=True, timeout=PATIENCE)
        assert ended.returncode == 1, ended.stderr
        assert {file: file.read_bytes() for file in self.state.iterdir()} == before
        return ended.stderr.decode()

    def files(self):
        """Each file's identity, which changes when it is written again."""
        found = {}
        for file in self.state.glob("*.tensord"):
            with suppress(FileNotFoundError):
                status = file.stat()
                found[file] = status.st_ino, status.st_mtime_ns
        return found

    def await_round(self):
        """Until a round of saves that began after this call has ended, with its removals."""
        marker = self.state / f"{0:032}.tensord"
        for _ in range(2):
            marker.touch()
            wait_until(lambda: not marker.exists())


@pytest.fixture
def service(folder):
    service = Restartable(folder)
    yield service
    if service.process:
        service.stop()


OFTEN = "--save-seconds", "1"
ACTOR = """
    buffer, actor, count = tensord.connect(sys.argv[1])["buffer"], int(sys.argv[2]), 0
    try:
        while True:
            row = {"actor": np.array(actor), "count": np.array(count), "obs": np.full(9, count)}
            buffer.add(row, priority=actor + count / 8)
            count += 1
            if count % 200 == 0:
                time.sleep(0.01)
    except tensord.Disconnected:
        print(count)
"""


def test_every_row_and_priority_survives_a_restart_under_live_writers(service):
    store = service.start(*OFTEN)
    buffer = store.replay_buffer("buffer", 2_000_000, sampler="prioritized")
    with ExitStack() as stack:
        actors = [stack.enter_context(python(ACTOR, service.socket, n)) for n in range(3)]
        wait_until(lambda: buffer.stats()["writers"] == 3 and len(buffer) > 5000)
        wait_until(service.files)
        buffer.update_priorities(np.arange(1000), np.full(1000, 1e9))
        service.stop()
        counts = [int(actor.stdout.read()) for actor in actors]

    buffer = service.start()["buffer"]
    rows = buffer.rows()
    assert len(rows) == len(buffer) > 5000
    for actor, count in enumerate(counts):
        found = rows["count"][rows["actor"] == actor].tolist()
        assert found in (list(range(count)), list(range(count + 1)))  # an add that raised may count
    assert (rows["obs"] == rows["count"][:, None]).all()
    expected = np.where(rows.ids < 1000, 1e9, rows["actor"] + rows["count"] / 8)
    assert (rows.priorities == expected).all()
    buffer.add(rows[0].to_dict())
    assert buffer.rows(len(rows)).priorities.tolist() == [1e9]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_every_kind_and_any_name_comes_back(service, number):
    names = ["..", "../up", "a/b", "A", "a", " ", "é", "e\u0301", "\n\x1b'", "n" * 1024]
    store = service.start()
    for at, name in enumerate(names):
        store.put(name, {"x": np.array(at)})
    store.get_or_create("tagged", lambda: {"x": np.ones(1)}, tag="v2")
    store.queue("queue").put({"x": np.array(7)})
    store.replay_buffer("not sized", 5)
    unnamed = store.tensordict({"x": np.ones(1)})
    service.stop(number)
    store = service.start()
    assert sorted(store) == sorted([*names, "tagged", "queue", "not sized"])
    assert [store[name]["x"] for name in names] == list(range(len(names)))
    assert store.get_or_create("tagged", dict, tag="v2")["x"] == unnamed["x"]
    assert store["queue"].get(timeout=0)["x"] == 7
    assert store["not sized"].settings["capacity"] == 5
    assert {file.stat().st_mode & 0o077 for file in [service.state, *service.files()]} == {0}


def test_old_arrays_stay_valid_and_old_handles_are_disconnected(service):
    old = service.start()
    td = old.put("data", {"x": np.arange(MIB)}, [MIB])
    array, queue, buffer = td["x"], old.queue("queue"), old.replay_buffer("buffer", 5)
    buffer.add({"x": np.ones(1)})
    service.restart()["data"][()] = 0
    assert (array == np.arange(MIB)).all()
    for call in (old.keys, td.clone, queue.get, buffer.sample, lambda: buffer.add({"x": [1.0]})):
        with pytest.raises(tensord.Disconnected):
            call()


def test_deleted_and_replaced_names(service):
    store = service.start()
    for name in ("deleted", "replaced", "another kind"):
        store.put(name, {"old": np.ones(1)})
    store = service.restart()
    del store["deleted"], store["another kind"]
    store.put("replaced", {"new": np.ones(1)})
    store.queue("another kind")
    (service.state / "notes.tensord").write_text("not the daemon's")
    store = service.restart()
    assert store.keys() == ["another kind", "replaced"]
    assert list(store["replaced"].keys()) == ["new"]
    assert isinstance(store["another kind"], tensord.Queue)
    assert (service.state / "notes.tensord").exists()


def test_what_was_saved_at_the_interval_survives_a_kill(service):
    store = service.start()
    store.put("deleted", {})
    store.put("direct", {"x": np.zeros(3)})
    store = service.restart(*OFTEN)
    del store["deleted"]
    store["direct"]["x"][1] = 5
    store.replay_buffer("buffer", 5).add({"x": np.ones(1)}, priority=3)
    store.queue("queue").put({"x": np.array(7)})
    service.await_round()
    service.crash()
    store = service.start()
    assert store.keys() == ["buffer", "direct", "queue"]
    assert store["direct"]["x"].tolist() == [0, 5, 0]
    assert store["buffer"].rows().priorities.tolist() == [3]
    assert store["queue"].get(timeout=0)["x"] == 7


def test_only_what_has_changed_is_written_again(service):
    store = service.start()
    store.put("data", {"x": np.zeros(MIB), "y": np.zeros(3)})
    store.queue("queue").put({"x": np.ones(2)})
    store.replay_buffer("buffer", 5, sampler="prioritized").extend({"x": np.arange(8)})
    store = service.restart(*OFTEN)
    before = service.files()
    service.await_round()
    store = service.restart()
    assert service.files() == before
    store["data"]["x"][-1] = 1
    store = service.restart()
    assert len(service.files().items() - before.items()) == 1
    assert store["data"]["x"][-1] == 1


def test_a_save_elsewhere_does_not_stand_for_the_folders(service, tmp_path):
    service.start().put("data", {"x": np.zeros(3)}, [3])
    store = service.restart()
    store["data"][()] = 1
    store.save("data", tmp_path / "copy.tensord")
    assert service.restart()["data"]["x"].all()


def test_a_buffer_that_filled_the_budget_fits_it_again(service):
    store = service.start("--memory", "40MiB")
    rows = 400_000
    store.replay_buffer("buffer", rows).extend({"x": np.arange(rows)})
    assert len(service.restart("--memory", "40MiB")["buffer"]) == rows


def test_a_daemon_that_cannot_load_everything_does_not_start(service):
    store = service.start()
    for name in "ab":
        store.put(name, {"x": np.ones(MIB // 2)})
    assert "another daemon" in service.refusal("--socket", service.socket + "2")
    service.stop()
    assert "raise --memory" in service.refusal("--memory", "6MiB")
    file = max(service.files())
    whole = file.read_bytes()
    for damaged in (whole[:-1], whole[:MIB] + b"\1" + whole[MIB + 1 :], b""):
        file.write_bytes(damaged)
        assert file.name in service.refusal()
    file.write_bytes(min(service.files()).read_bytes())
    assert "another name" in service.refusal()
    file.write_bytes(whole)
    assert service.start().keys() == ["a", "b"]


def test_what_a_killed_daemon_left_half_written_is_removed(service):
    service.state.mkdir()
    (service.state / ".tensord-0123456789abcdef.partial").touch()
    service.start()
    assert os.listdir(service.state) == []


def test_a_failed_last_save_fails_and_keeps_what_it_can(service):
    store = service.start()
    store.put("large", {"old": np.ones(1)})
    store.put("renamed", {})
    store = service.restart()
    store.put("large", {"new": np.ones(MIB)})
    store.put("small", {})
    del store["renamed"]
    resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (MIB, MIB))
    log = service.stop(status=1)
    assert 'cannot save "large"' in log.replace("'", '"')
    assert len(os.listdir(service.state)) == 3
    store = service.start()
    assert store.keys() == ["large", "renamed", "small"]
    assert list(store["large"].keys()) == ["old"]


def test_a_failed_save_at_the_interval_is_logged_and_tried_again(service):
    store = service.start(*OFTEN)
    td = store.tensordict({"x": np.ones(MIB)})
    usual = resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE)
    store.put("large", {})
    resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (MIB, usual[1]))
    store["large"]["x"] = td["x"]
    assert "cannot save" in service.process.stderr.readline()
    resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, usual)
    service.await_round()
    service.crash()
    assert service.start()["large"]["x"].all()


def test_renamed_data_keeps_its_old_file_until_the_new_one_is_there(service):
    service.start().put("old", {"x": np.ones(MIB)})
    store = service.restart(*OFTEN)
    resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (MIB, MIB))
    store["new"] = store["old"]
    del store["old"]
    wait_until(lambda: store.stats()["failed_saves"] > 2)
    service.crash()
    assert service.start()["old"]["x"].all()


def test_stop_is_refused_while_the_folder_cannot_take_the_data(service):
    store = service.start()
    store.put("data", {"x": np.ones(MIB)})
    usual = resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (MIB, usual[1]))
    stop = [sys.executable, "-m", "tensord._ctl", "stop", "--socket", service.socket]
    refused = subprocess.run(stop, capture_output=True, text=True)
    assert refused.returncode == 4
    assert "cannot be saved" in refused.stderr
    resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, usual)
    subprocess.run(stop, check=True)
    service.process.wait(PATIENCE)  # a signal might catch it on its way out
    service.stop()
    assert service.start()["data"]["x"].all()


def test_a_hang_up_saves(service):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # in case the tests run under nohup
    service.start().put("data", {"x": np.ones(3)})
    signal.signal(signal.SIGHUP, before)
    service.stop(signal.SIGHUP)
    assert service.start().keys() == ["data"]


def test_the_folder_is_made_with_its_parents_and_must_not_be_open_to_all(service):
    service.state /= "further/down"
    service.start()
    service.stop()
    service.state.chmod(0o777)
    assert "anyone may write" in service.refusal()


def test_a_write_through_a_view_or_another_name_makes_a_name_unsaved(store, tmp_path):
    td = store.put("data", {"x": np.zeros(4)}, [4])
    store["alias"] = td
    for target in (td[:2], td.select("x"), store["alias"]):
        store.save("data", tmp_path / "data.tensord")
        before = store.stats()["contents"][1]
        target.fill_("x", 1)
        assert (before["unsaved"], store.stats()["contents"][1]["unsaved"]) == (False, True)
