"""tensorctl, and the statistics under it, against real daemons."""

import fcntl
import json
import os
import re
import select
import shutil
import signal
import struct
import subprocess
import sys
import termios
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from socket import AF_UNIX
from socket import socket as Socket

import msgpack
import numpy as np
import pyte
import pytest

import tensord
from support import (
    PATIENCE,
    assert_clean_exit,
    freeze,
    is_running,
    output_of,
    python,
    start_daemon,
    wait_until,
)
from tensord._ctl import figures, frame, main, text

PROGRAM = [sys.executable, "-m", "tensord._ctl"]
ODD_NAMES = ["\x1b[2J\x07", "two\nlines", 'a "quote"', "a\\nb", "a\nb", "\u202egnp", "\x9b1m", ""]
ROWS = {"x": np.zeros((100, 4), np.float32), "next": {"y": np.arange(100)}}


@pytest.fixture
def ctl(daemon, capsys):
    """Runs a command in this process, checks its status, and gives what it has printed."""

    def run(*arguments, status=0, socket=daemon.socket):
        try:
            actual = main([*(["--socket", socket] if socket else []), *map(str, arguments)])
        except SystemExit as exit:
            actual = exit.code
        out, err = capsys.readouterr()
        assert actual == status, err
        assert is_safe(out + err)
        if status:
            assert re.fullmatch(r"tensorctl: .+\n", err)
            return err
        return json.loads(out) if "--json" in arguments else out

    return run


def is_safe(output):
    return output.replace("\n", "").isprintable()


def words(output):
    return [line.split() for line in output.splitlines()]


def operation(store, name):
    return next(each for each in store.stats()["operations"] if each["name"] == name)


@contextmanager
def blocked(daemon, *calls):
    """Each call waits in a thread, on a connection of its own, until the block ends."""

    def run(call, store):
        with suppress(tensord.Disconnected):
            call(store)

    with ExitStack() as stack:
        for call in calls:
            store = tensord.connect(daemon.socket)
            thread = threading.Thread(target=run, args=(call, store))
            thread.start()
            stack.callback(thread.join)
            stack.callback(store.close)
        wait_until(lambda: store.stats()["waiting"] == len(calls))
        yield


# The daemon's figures


def test_contents_describe_each_kind(store):
    store.put("data", ROWS, [100])
    store["lazy"] = tensord.lazy_stack([store["data"], store["data"]])
    queue = store.queue("queue", maxsize=3)
    queue.put(ROWS), queue.put(ROWS), queue.get()
    buffer = store.replay_buffer("replay", 1000)
    buffer.extend(ROWS)
    buffer.sample(32)
    buffer.extend(ROWS)  # which the daemon has not looked at yet
    stats = store.stats()
    keys = "name", "kind", "batch_size", "length", "capacity", "added", "taken"
    assert [tuple(entry[key] for key in keys) for entry in stats["contents"]] == [
        ("data", "tensordict", (100,), 100, 0, 0, 0),
        ("lazy", "lazy_stack", (2, 100), 2, 0, 0, 0),
        ("queue", "queue", (), 1, 3, 2, 1),
        ("replay", "replay_buffer", (), 200, 1000, 200, 32),
    ]
    assert all(each["bytes"] >= 2400 and each["device"] == "cpu" for each in stats["contents"])
    store["data"][np.arange(7)]
    moved = [store.stats()[key] for key in figures.TRAFFIC]
    assert moved == [stats["rows_gathered"] + 7, 200, 32, 2, 1]


def test_more_names_than_one_reply_lists(store):
    data = store.tensordict({})
    names = sorted(["", *map(str, range(5000))])
    for name in names:
        store[name] = data
    assert [entry["name"] for entry in store.stats()["contents"]] == names


def test_each_call_is_counted_once_wherever_it_runs(store):
    data = store.put("data", {"x": np.zeros((4096, 1024))}, [4096])
    data[np.arange(6)[::2]], tensord.cat([data] * 2)  # on the loop, and on a worker
    with pytest.raises(KeyError):
        del store["absent"]
    derive, delete = operation(store, "derive"), operation(store, "delete")
    assert (derive["calls"], sum(derive["latency"]), derive["failures"]) == (2, 2, 0)
    assert (delete["calls"], delete["failures"]) == (1, 1)
    bounds = [figures.latency_bound(at) * calls for at, calls in enumerate(derive["latency"])]
    assert sum(bounds) / 2 <= derive["total_ns"] < sum(bounds)


def test_latency_leaves_out_waiting_for_others(store, daemon):
    queue = store.queue("queue")
    with blocked(daemon, lambda other: other["queue"].get()):
        wait_until(lambda: store.stats()["waiters"][0]["waited_ns"] > 1e8)
        before = store.stats()["uptime_ns"]
        queue.put(ROWS)
        wait_until(lambda: store.stats()["items_taken"] == 1)
    pop = operation(store, "pop")
    assert pop["calls"] == 1
    assert pop["total_ns"] <= store.stats()["uptime_ns"] - before  # true at any speed


def test_every_wait_has_its_name_and_reason(store, daemon, ctl):
    def write(other):
        buffer = other["ahead"]
        while True:
            buffer.extend(ROWS)

    store.queue("empty"), store.queue("full", maxsize=1).put(ROWS)
    version = store.put("weights", ROWS).version
    store.replay_buffer("young", 1000, min_size=500).extend(ROWS)
    store.replay_buffer("behind", 1000, samples_per_insert=1).extend(ROWS)
    store.replay_buffer("ahead", 1000, {"x": ROWS["x"][0], "next": {"y": 0}}, samples_per_insert=1)
    calls = {
        ("empty", "item"): lambda other: other["empty"].get(),
        ("full", "room"): lambda other: other["full"].put(ROWS),
        ("absent", "name"): lambda other: other.get("absent", timeout=PATIENCE),
        ("weights", "version"): lambda o: o.get("weights", newer_than=version, timeout=PATIENCE),
        ("young", "min_size"): lambda other: other["young"].sample(1),
        ("behind", "inserts"): lambda other: other["behind"].sample(500),
        ("ahead", "samples"): write,
    }
    with blocked(daemon, *calls.values()):
        waiters = store.stats()["waiters"]
        assert {(each["name"], each["reason"]) for each in waiters} == set(calls)
        assert {each["pid"] for each in waiters} == {os.getpid()}
        assert "samplers: ahead is rate-limited" in ctl("top", "--interval", 0.01)
        assert "room: full is full" in ctl("show", "full")
        assert 'waiting_calls{name="empty",reason="item"} 1\n' in ctl("stats", "--prometheus")
    wait_until(lambda: store.stats()["waiters"] == [])


def test_percentiles_lie_in_their_buckets():
    latency = [0, 0, 98, 0, 2]
    assert 512 < figures.percentile(latency, 0.5) < 1024
    assert 2048 < figures.percentile(latency, 0.99) < 4096
    assert figures.percentile([0, 0], 0.5) is None


# Looking


def test_ls_follows_saves_and_changes(store, ctl, tmp_path):
    data = store.put("data", ROWS, [100])
    store.queue("queue")
    assert [line[:3] for line in words(ctl("ls"))] == [
        ["NAME", "KIND", "LENGTH"],
        ["data", "TensorDict", "[100]"],
        ["queue", "queue", "0/8"],
    ]
    assert [entry["unsaved"] for entry in ctl("ls", "d*", "--json")] == [True]
    ctl("save", "data", tmp_path / "data.tensord")
    assert words(ctl("ls", "data"))[1][-1] == "yes"
    data[0] = data[1]
    assert words(ctl("ls", "data"))[1][-1] == "no"


def test_show_draws_the_tree(store, ctl):
    scale = tensord.UnbatchedTensor(np.ones(3, np.complex64))
    data = store.put("data", ROWS | {"flag": np.ones(100, bool), "scale": scale}, [100])
    assert ctl("show", "data").splitlines()[1:] == [
        "├─ x      float32    [100, 4]  1.6 KiB",
        "├─ next              [100]       800 B",
        "│  └─ y   int64      [100]       800 B",
        "├─ flag   bool       [100]       100 B",
        "└─ scale  complex64  [3]          24 B  unbatched",
    ]
    assert ctl("show", "data", "--json")["tree"]["keys"]["next"]["keys"]["y"]["bytes"] == 800
    store["lazy"] = tensord.lazy_stack([data["next"]] * 9 + [data.select("x")])
    assert re.findall(r"─ (\S+)", ctl("show", "lazy")) == ["[0..8]", "y", "[9]", "x"]


def test_show_leaves_queues_and_buffers_as_they_are(store, ctl):
    store.queue("queue", subscribers=1).put(ROWS)
    buffer = store.replay_buffer("replay", 1000, sampler="prioritized", min_size=500)
    assert ctl("show", "replay", "--json")["row"] is None
    buffer.extend(ROWS)
    before = store.stats()["contents"]
    shown = words(ctl("show", "replay") + ctl("show", "queue"))
    for line in ("├─ x float32 [4] 16 B", "sampler prioritized", "min_size 500", "subscribers 1"):
        assert line.split() in shown
    assert store.stats()["contents"] == before
    assert store["queue"].get(timeout=0)["x"].shape == (100, 4)


def test_odd_names_print_safely_and_stay_apart(store, ctl):
    for name in ODD_NAMES:
        store.put(name, {key: np.zeros(1) for key in ODD_NAMES if key})
    assert len(set(ctl("ls").splitlines())) == len(ODD_NAMES) + 1
    assert [entry["name"] for entry in ctl("ls", "--json")] == sorted(ODD_NAMES)
    assert len(ctl("show", ODD_NAMES[0]).splitlines()) == len(ODD_NAMES)
    assert r'"\u202egnp"' in ctl("top", "--interval", 0.01)
    assert r'"\u202e\x1b"' in ctl("rm", "\u202e\x1b", status=1)
    labels = re.findall(r'^tensord_name_bytes\{name="(.*)",k', ctl("stats", "--prometheus"), re.M)
    assert len(set(labels)) == len(ODD_NAMES)


def test_prometheus_text_is_well_formed(store, ctl):
    for name in ODD_NAMES:
        store.queue(name).put(ROWS)
    pair = r'[a-z]+="(?:[^"\\]|\\["\\n])*"'
    series, types = {}, {}
    for line in ctl("stats", "--prometheus").splitlines():
        if line.startswith("# TYPE"):
            assert types.setdefault(line.split()[2], line) is line
        elif not line.startswith("# HELP"):
            key, name, value = re.fullmatch(
                rf"(([a-z_]+)(?:\{{{pair}(?:,{pair})*\}})?) (\S+)", line
            ).groups()
            assert key not in series
            assert list(types)[-1] in (name, name.rpartition("_")[0])
            series[key] = float(value)
    histogram = "tensord_request_duration_seconds"
    assert series[histogram + '_bucket{operation="push",le="+Inf"}'] == len(ODD_NAMES)
    assert series[histogram + '_count{operation="push"}'] == len(ODD_NAMES)
    assert series["tensord_items_put_total"] == ctl("stats", "--json")["items_put"]
    assert ["items", "put", str(len(ODD_NAMES))] in words(ctl("stats"))


def test_top_names_who_holds_what_no_name_keeps(store, daemon, ctl):
    store.put("data", {"x": np.zeros(1 << 17)})
    code = """
        store = tensord.connect(sys.argv[1])
        held = store["data"], store["data"].clone(), store["data"].clone()
        print(flush=True), input()
    """
    with python(code, daemon.socket, "\x1b[31m") as holder:
        holder.stdout.readline()
        (process,) = ctl("top", "--interval", 0.01, "--json")["processes"]
        shown = ctl("top", "--interval", 0.01)
    assert (process["held_bytes"], process["unnamed_bytes"]) == (3 << 20, 2 << 20)
    assert process["command"].endswith("\x1b[31m")
    assert re.search(rf"{holder.pid} +3.0 MiB +2.0 MiB +python", shown)


def test_a_frame_fits_any_terminal(store, daemon):
    for at in range(30):
        store.queue("数据e\u0301" * at)
    before = store.stats()
    with blocked(daemon, lambda other: other.get("宽" * 200, timeout=PATIENCE)):
        shown = figures.activity(before, store.stats())
    for columns, height in [(1, 1), (20, 5), (41, 12), (60, 19), (80, 24), (300, 100)]:
        lines = [line.text for line in frame.Layout(store.socket).fit(shown, columns, height)]
        assert len(lines) <= height
        assert max(map(text.width, lines)) <= columns
        assert height < 12 or any(line.startswith("OPERATION") for line in lines)
    assert text.width("数据e\u0301") == 5


class Terminal:
    """`top` on a pseudo-terminal, and what that shows."""

    def __init__(self, socket):
        self.ours, self.theirs = os.openpty()
        self.modes = termios.tcgetattr(self.theirs)
        self.screen = pyte.Screen(100, 30)
        self.stream, self.raw = pyte.ByteStream(self.screen), b""
        self.resize(100, 30)
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *PROGRAM, "top", "--socket", socket, "--interval", "0.05"],
            **dict.fromkeys(["stdin", "stdout", "stderr"], self.theirs),
            env=os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"},
        )

    def resize(self, columns, lines):
        self.screen.resize(lines, columns)
        fcntl.ioctl(self.ours, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def read(self):
        while select.select([self.ours], [], [], 0)[0]:
            chunk = os.read(self.ours, 1 << 16)
            self.raw += chunk
            self.stream.feed(chunk)
        return "\n".join(self.screen.display)

    def shows(self, pattern):
        wait_until(lambda: re.search(pattern, self.read(), re.M), self.read)

    def ends_as_it_began(self):
        wait_until(lambda: self.read() and self.process.poll() is not None)
        self.read()
        restored = termios.tcgetattr(self.theirs) == self.modes and not self.screen.cursor.hidden
        return restored and self.raw.count(b"\x1b[?1049h") == self.raw.count(b"\x1b[?1049l") == 1


@pytest.fixture
def terminal(daemon):
    made = Terminal(daemon.socket)
    made.shows("no names")
    yield made
    made.process.kill()
    made.process.wait()
    os.close(made.ours), os.close(made.theirs)


def test_top_is_live_follows_the_size_and_quits_on_q(terminal, store, daemon):
    for at in range(12):
        store.queue(f"queue-{at:02}")
    with blocked(daemon, lambda other: other["queue-03"].get()):
        terminal.shows(rf"an item: queue-03 is empty +{os.getpid()}")
        terminal.shows("^queue-11 ")
        terminal.resize(50, 14)
        terminal.shows(r"(?s)\Atensord.*^and \d+ more.*^OPERATION")
    os.write(terminal.ours, b"q")
    assert terminal.ends_as_it_began()
    assert terminal.process.returncode == 0


@pytest.mark.parametrize(("ending", "status"), [("ctrl-c", 0), ("sigterm", 143), ("daemon", 1)])
def test_top_restores_the_terminal(terminal, daemon, ending, status):
    if ending == "ctrl-c":
        os.write(terminal.ours, b"\x03")
    elif ending == "sigterm":
        terminal.process.terminate()
    else:
        daemon.kill()
    assert terminal.ends_as_it_began()
    assert terminal.process.returncode == status
    assert b"Traceback" not in terminal.raw


# Changing


def test_save_load_and_rm(store, ctl, tmp_path):
    path = tmp_path / "my data.tensord"
    store.put("data", ROWS)
    assert ctl("save", "data", path, "--json") == {"name": "data", "path": str(path)}
    options = "--batch-size", 100, "--keys", "next/y", "--device", "cpu"
    assert "batch size [100]" in ctl("load", "copy", path, *options)
    assert list(store["copy"].keys(True, True)) == [("next", "y")]
    assert '"absent"' in ctl("rm", "absent", "data", status=1)
    assert ctl("rm", "-f", "data", "copy", "--json") == {"removed": ["copy"], "missing": ["data"]}
    assert store.keys() == []


def test_other_formats_pass_through(store, ctl, tmp_path):
    with open(tmp_path / "data.bin", "wb") as file:
        np.savez(file, x=np.arange(6), y=np.zeros(6))
    assert "npz" in ctl("load", "data", tmp_path / "data.bin", status=1)
    options = "--format", "npz", "--batch-size", 6, "--keys", "x", "--json"
    assert ctl("load", "data", tmp_path / "data.bin", *options)["batch_size"] == [6]
    ctl("save", "data", tmp_path / "copy.npz")
    with np.load(tmp_path / "copy.npz") as copy:
        assert {key: copy[key].tolist() for key in copy} == {"x": [0, 1, 2, 3, 4, 5]}
    assert ctl("ls", "--json")[0]["unsaved"]  # only a snapshot counts


def test_keys_before_the_name_and_in_advice(store, ctl, tmp_path):
    path = tmp_path / "f.npz"
    np.savez(path, **{"a b": [1], "n/x": [2], "n/text": ["a"]})
    assert "try --keys='a b' --keys=n/x," in ctl("load", "data", path, status=1)
    assert "pass --format one of" in ctl("load", "data", __file__, status=1)
    ctl("load", "--keys=a b", "--keys", "n/x", "data", path)
    assert set(store["data"].keys(True, True)) == {"a b", ("n", "x")}
    with pytest.raises(TypeError, match=r"keys=\['a b'"):
        store.load(None, path)


def test_stop_refuses_until_all_is_saved(store, daemon, ctl, tmp_path):
    for at in range(6):
        store.put(f"data-{at}", ROWS)
    store.queue("an empty queue")
    assert '"data-0", "data-1", "data-2", "data-3" and 2 more' in ctl("stop", status=4)
    for at in range(6):
        store.save(f"data-{at}", tmp_path / "data.tensord")
    buffer = store.replay_buffer("replay", 1000)
    buffer.extend(ROWS)
    store.save("replay", tmp_path / "replay.tensord")
    buffer.extend(ROWS)  # still in the writer's ring
    assert 'data: "replay";' in ctl("stop", status=4)
    ctl("rm", "replay")
    assert ctl("stop", "--json") == {"pid": daemon.pid}
    assert not os.path.exists(daemon.socket)
    assert daemon.wait(PATIENCE) == 0


def test_nothing_is_accepted_behind_a_stop(daemon):
    calls = [1, "hello", 2], [2, "stop", False], [3, "put", "late", "", [["dict", [], []]]]
    with Socket(AF_UNIX) as raw:
        raw.connect(daemon.socket)
        raw.sendall(b"".join(struct.pack(">I", len(b)) + b for b in map(msgpack.packb, calls)))
        with raw.makefile("rb") as replies:
            heads = iter(lambda: replies.read(4), b"")
            got = [msgpack.unpackb(replies.read(*struct.unpack(">I", head)))[:2] for head in heads]
    assert got == [[1, 0], [2, 0]]
    assert daemon.wait(PATIENCE) == 0


def test_a_forced_stop_ends_those_who_wait(store, daemon, ctl):
    store.put("data", ROWS)
    with blocked(daemon, lambda other: other.get("absent", timeout=PATIENCE)):
        ctl("stop", "--force")
    assert daemon.wait(PATIENCE) == 0


def test_stop_with_a_state_folder_saves_or_says_that_it_could_not(ctl, folder, tmp_path):
    socket, state = os.path.join(folder, "kept"), tmp_path / "state"
    kept = start_daemon(socket, "--state-dir", state)
    try:
        with tensord.connect(socket) as store:
            store.put("data", ROWS)
            assert store.stats()["state_dir"] == str(state)
        ctl("stop", socket=socket)
        kept.wait(PATIENCE)  # a signal might catch it on its way out
        assert len(list(state.iterdir())) == 1
    finally:
        assert_clean_exit(kept)
    with start_daemon(socket, "--state-dir", tmp_path / "lost") as doomed:
        try:
            with tensord.connect(socket) as store:
                store.put("data", ROWS)
            shutil.rmtree(tmp_path / "lost")
            assert "cannot be saved" in ctl("stop", socket=socket, status=4)
            assert "1 of 1 names could not be saved" in ctl("stop", "-f", socket=socket, status=1)
            assert doomed.wait(PATIENCE) == 1
        finally:
            doomed.kill()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root to become another user")
def test_a_member_of_the_group_may_look_but_not_stop(folder):
    os.chmod(folder, 0o755)
    shared = start_daemon(os.path.join(folder, "shared"), "--allow-group", "61100")
    code = """
        from tensord._ctl import main
        sys.stderr = sys.stdout
        main(["ls", "--socket", sys.argv[1]])  # while it can still import
        os.setgid(61100), os.setuid(61002)
        print([main([*line, "--socket", sys.argv[1]]) for line in (["ls"], ["stop", "--force"])])
    """
    try:
        assert output_of(code, shared.socket).endswith("own user, 0, may stop it\n[0, 1]")
        assert shared.poll() is None
    finally:
        assert_clean_exit(shared)


def test_only_load_starts_the_users_own_daemon(store, ctl, folder, tmp_path):
    path = tmp_path / "data.tensord"
    store.save(store.tensordict(ROWS), path)
    for command in "ls", "show x", "top", "stats", "save x y", "rm x", "stop":
        assert "no daemon is running" in ctl(*command.split(), socket=None, status=3)
    assert "launch(), pass --socket" in ctl("ls", socket=None, status=3)
    ctl("load", "data", tmp_path / "absent.npz", socket=None, status=1)
    ctl("load", "data", path, socket=os.path.join(folder, "absent"), status=3)
    assert list(Path(folder).glob("tensord-*/*")) == []
    ctl("load", "data", path, socket=None)
    try:
        assert [entry["name"] for entry in ctl("ls", "--json", socket=None)] == ["data"]
    finally:
        pid = ctl("stop", "--json", socket=None)["pid"]
    wait_until(lambda: not is_running(pid))


# Mistakes


@pytest.mark.parametrize(
    "line",
    ["", "list", "show", "ls --timeout 0", "top --interval nan", "load a b --batch-size 1,x"],
)
def test_a_mistake_on_the_command_line(ctl, line):
    assert "--help" in ctl(*line.split(), status=2)


def test_failures_take_one_line(store, daemon, ctl, tmp_path):
    damaged = tmp_path / "damaged.tensord"
    damaged.write_bytes(b"x" * 100)
    store.put("data", ROWS)
    assert "damaged.tensord" in ctl("load", "data", damaged, status=1)
    assert '"absent"' in ctl("show", "absent", status=1)
    assert '"absent"' in ctl("save", "absent", damaged, status=1)
    assert "nowhere" in ctl("save", "data", tmp_path / "nowhere" / "data.tensord", status=1)
    freeze(daemon)
    try:
        assert "did not answer" in ctl("ls", "--timeout", 0.1, status=1)
    finally:
        daemon.send_signal(signal.SIGCONT)


def test_a_closed_pipe_is_no_cause_for_complaint(daemon):
    reading, writing = os.pipe()
    os.close(reading)
    command = [*PROGRAM, "stats", "--socket", daemon.socket]
    with open(writing, "w") as pipe:
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, b"")


def test_an_ascii_terminal(store, daemon):
    store.put("données", {"数": np.zeros(1)})
    command = [*PROGRAM, "show", "données", "--socket", daemon.socket]
    shown = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert re.match(rb"donn\\xe9es: .*\n`- \\u6570  float64", shown)
