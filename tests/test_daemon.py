"""Starting, finding and stopping daemons."""

import os
import signal
import socket
import stat
import subprocess
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import tensord
from support import (
    DAEMON,
    assert_clean_exit,
    is_running,
    output_of,
    python,
    start_daemon,
    wait_until,
)


def run_daemon(*options):
    run = subprocess.run([DAEMON, *options], capture_output=True, text=True, timeout=30)
    return run.returncode, run.stderr + run.stdout


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly_while_it_is_busy(folder, stop):
    daemon = start_daemon(f"{folder}/s")
    code = """
        td = tensord.connect(sys.argv[1]).put("x", {"x": np.ones((64, 1 << 17))}, [64])
        try:
            while True:
                td.clone(), print("busy")
        except tensord.Disconnected:
            print(td["x"].all())
    """
    with python(code, daemon.socket) as client:
        client.stdout.readline()
        daemon.send_signal(stop)
        assert daemon.wait(30) == 0, daemon.stderr.read()
        assert client.stdout.read().split()[-1] == "True"
    daemon.stderr.close()
    assert os.listdir(folder) == []


def test_a_stale_variable_is_named(folder, monkeypatch):
    monkeypatch.setenv("TENSORD_SOCKET", f"{folder}/gone")
    with pytest.raises(tensord.Disconnected, match=r"no daemon answers.*unset \$TENSORD_SOCKET"):
        tensord.connect()


def test_it_starts_over_a_stale_socket_but_not_a_live_one(daemon):
    status, message = run_daemon("--socket", daemon.socket)
    assert (status, "another daemon already serves" in message) == (1, True)
    assert tensord.connect(daemon.socket).pid == daemon.pid
    daemon.kill()
    daemon.wait()
    with pytest.raises(tensord.Disconnected, match="no daemon answers"):
        tensord.connect(daemon.socket)
    successor = start_daemon(daemon.socket)
    assert tensord.connect(daemon.socket).pid == successor.pid
    assert_clean_exit(successor)


def test_it_leaves_other_files_alone(folder):
    Path(folder, "notes").write_text("precious")
    assert "is not a socket" in run_daemon("--socket", f"{folder}/notes")[1]
    assert Path(folder, "notes").read_text() == "precious"
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(f"{folder}/other")
        other.listen()
        assert "another program" in run_daemon("--socket", f"{folder}/other")[1]
    assert sorted(os.listdir(folder)) == ["notes", "other"]


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--help"], 0, "--memory SIZE"),
        (["--version"], 0, tensord.__version__),
        (["--memory", "lots"], 2, '"lots" is not a size'),
        (["--memory"], 2, "needs a value"),
        (["--threads", "0"], 2, "from 1 to 1024"),
        (["--allow-group", "no such"], 2, 'there is no group "no such"'),
        (["--allow-group", "-1"], 2, "there is no group"),
        (["--allow-group", "4294967295"], 2, "there is no group"),
        (["--allow-group", "root"], 1, "--allow-group needs --socket"),
        (["--bogus"], 2, 'unknown option "--bogus"'),
        (["--socket", "s" * 108], 1, "1 to 107 bytes"),
        (["--socket", "/no/such/folder/s"], 1, "No such file or directory"),
    ],
)
def test_command_line(options, status, message):
    result = run_daemon(*options)
    assert result[0] == status
    assert message in result[1]


@pytest.mark.parametrize(
    ("size", "limit"), [("1.5GiB", 3 << 29), ("500MB", 500_000_000), ("2 g", 2 << 30), (4096, 4096)]
)
def test_launch_and_its_budget(folder, size, limit):
    with tensord.launch(memory=size) as store:
        assert store.stats()["limit_bytes"] == limit
        assert tensord.connect(Path(store.socket)).pid == store.pid
        assert stat.S_IMODE(os.stat(store.socket).st_mode) == 0o600
        with pytest.raises(tensord.StoreFull, match="this daemon was started with"):
            tensord.connect(store.socket, memory="1TiB")
    assert not is_running(store.pid)
    assert os.listdir(folder) == []


def test_a_private_daemon_goes_with_its_owner_though_a_child_lives(folder):
    code = """
        store = tensord.launch()
        if not os.fork():
            store.close()  # a child's close must not end it
            print(store.pid)
        sys.stdin.read()
    """
    with python(code) as owner:
        pid = int(owner.stdout.readline())
        (private,) = Path(folder).iterdir()
        assert tensord.connect(private / "socket").pid == pid
        owner.kill()
        wait_until(lambda: not is_running(pid))
    assert os.listdir(folder) == []


def test_a_named_socket_never_starts_a_daemon(folder, monkeypatch):
    monkeypatch.setenv("TENSORD_SOCKET", f"{folder}/absent")
    with pytest.raises(tensord.Disconnected, match="absent"):
        tensord.connect()
    assert os.listdir(folder) == []


def test_a_missing_program_is_named(monkeypatch, folder):
    monkeypatch.setenv("TENSORD_DAEMON", "/no/such/tensord")
    with pytest.raises(tensord.Error, match="/no/such/tensord"):
        tensord.launch()
    assert os.listdir(folder) == []


def test_eight_racing_ranks_get_one_daemon_which_stays_while_it_is_used(monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", "/run/user/that/is/gone")
    code = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print("ready"), sys.stdin.readline()
        store = tensord.connect()
        store.put(f"rank{sys.argv[1]}", {"x": 1})
        print(store.pid)
    """
    with ExitStack() as stack:
        ranks = [stack.enter_context(python(code, n, stderr=subprocess.PIPE)) for n in range(8)]
        assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 8
        for rank in ranks:
            print(file=rank.stdin, flush=True)
        outputs = [rank.communicate(timeout=60) for rank in ranks]
    (pid,) = {int(output) for output, _ in outputs}
    try:
        assert "".join(log for _, log in outputs).count("started a daemon") == 1
        assert os.sched_getaffinity(pid) >= os.sched_getaffinity(0)
        with tensord.connect(memory="1TiB") as store:
            assert (store.pid, len(store.keys())) == (pid, 8)
            assert store.stats()["limit_bytes"] == 1 << 40
            grid, rows = store.zeros({"x": 0}, [1, 1]), np.zeros(10**6, int)
            with pytest.raises(tensord.StoreFull, match=r"budget is 1\.0 TiB"):
                grid[rows[:, None], rows]
            del grid
            for name in store:
                del store[name]
        wait_until(lambda: not is_running(pid))
    finally:
        if is_running(pid):
            os.kill(pid, signal.SIGKILL)


def test_it_outlasts_the_login_session_that_started_it(folder):
    runtime = Path(folder, "runtime")
    runtime.mkdir()
    code = """
        store = tensord.connect()
        store.put("kept", {"x": 7})
        print(store.pid), time.sleep(60)
    """
    login = {"env": os.environ | {"XDG_RUNTIME_DIR": str(runtime)}, "start_new_session": True}
    with python(code, cwd=runtime, stderr=subprocess.DEVNULL, **login) as shell:
        pid = int(shell.stdout.readline())
        try:
            assert os.getsid(pid) != shell.pid
            os.killpg(shell.pid, signal.SIGHUP)
            shell.wait()
            runtime.rmdir()
            with tensord.connect() as store:
                assert (store.pid, store["kept"]["x"]) == (pid, 7)
        finally:
            os.kill(pid, signal.SIGTERM)
    wait_until(lambda: not is_running(pid))


def test_each_batch_job_has_its_own_daemon():
    code = "store = tensord.connect(); print(store.pid, store.socket)"
    jobs = [
        output_of(code, env=os.environ | {"SLURM_JOB_ID": job}).split() for job in ("1", "../2")
    ]
    assert [Path(path).name for _, path in jobs] == ["job-1.sock", "job-.._2.sock"]
    wait_until(lambda: not any(is_running(pid) for pid, _ in jobs))
