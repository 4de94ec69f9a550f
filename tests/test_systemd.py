"""Activation, notification, logs and the installed units, with the test as the service manager."""

import fcntl
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

import tensord
from support import (
    DAEMON,
    MIB,
    PATIENCE,
    ROOT,
    assert_clean_exit,
    output_of,
    python,
    start_daemon,
    wait_until,
    wait_until_asleep,
    wait_until_steady,
)


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


class Manager:
    """The other end of $NOTIFY_SOCKET."""

    def __init__(self, address):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(re.sub("^@", "\0", address))
        self.socket.settimeout(PATIENCE)
        self.address = address
        self.env = os.environ | {"NOTIFY_SOCKET": address}

    def next(self):
        return dict(line.split("=", 1) for line in self.socket.recv(999).decode().splitlines())

    def until(self, name):
        while name not in (message := self.next()):
            pass
        return message

    def pending(self):
        messages = []
        self.socket.setblocking(False)
        with suppress(BlockingIOError):
            while True:
                messages.append(self.next())
        self.socket.settimeout(PATIENCE)
        return messages


@pytest.fixture
def manager(folder):
    manager = Manager(f"{folder}/notify")
    with manager.socket:
        yield manager


@pytest.fixture
def listener(folder):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/s")
        listener.listen()
        yield listener


@contextmanager
def running(*command, stderr=subprocess.PIPE, **popen):
    with subprocess.Popen(command, stderr=stderr, text=True, **popen) as process:
        try:
            yield process
        finally:
            process.kill()


def inheriting(listener, *options, **popen):
    """Like systemd, and unlike systemd-socket-activate, this keeps the socket for a successor."""
    script = 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 </dev/null'
    return running("sh", "-c", script, "sh", DAEMON, *options, stdin=listener, **popen)


@contextmanager
def activator(paths, *arguments):
    with running(
        "systemd-socket-activate", *[f"-l{path}" for path in paths], *arguments
    ) as process:
        for _ in paths:
            assert "Listening on" in process.stderr.readline()
        yield process


def fill_state(folder):
    daemon = start_daemon(f"{folder}/first", "--state-dir", f"{folder}/state")
    with tensord.connect(daemon.socket) as store:
        store.put("kept", {"x": np.ones(64 * MIB, np.uint8)})
    assert_clean_exit(daemon)


# Activation


@needs("systemd-socket-activate")
@pytest.mark.parametrize("names", ["any", "other:tensord"])
def test_the_first_client_starts_it(folder, names):
    paths = [f"{folder}/{name}" for name in names.split(":")]
    with activator(paths, f"--fdname={names}", DAEMON) as daemon:
        with tensord.connect(paths[-1]) as store:
            assert store.pid == daemon.pid
        assert_clean_exit(daemon)
    assert sorted(map(str, Path(folder).iterdir())) == paths


@needs("systemd-socket-activate")
@pytest.mark.parametrize("names", ["a:tensords", "tensord:tensord"])
def test_it_does_not_guess_between_sockets(folder, names):
    with activator([f"{folder}/a", f"{folder}/b"], f"--fdname={names}", DAEMON) as daemon:
        with pytest.raises(tensord.Disconnected):
            tensord.connect(f"{folder}/a")
        assert "exactly one must be named tensord" in daemon.stderr.read()
        assert daemon.wait() == 1


@pytest.mark.parametrize("flaw", ["packets", "not listening", "abstract", "file"])
def test_it_refuses_what_is_not_a_listening_socket_with_a_path(folder, flaw):
    kind = socket.SOCK_SEQPACKET if flaw == "packets" else socket.SOCK_STREAM
    with socket.socket(socket.AF_UNIX, kind) as passed:
        passed.bind("\0" * (flaw == "abstract") + f"{folder}/s")
        if flaw != "not listening":
            passed.listen()
        with inheriting(subprocess.DEVNULL if flaw == "file" else passed) as daemon:
            assert "needs ListenStream=/PATH and Accept=no" in daemon.stderr.read()
            assert daemon.wait() == 1


def test_it_ignores_what_was_meant_for_another_process(folder, manager, monkeypatch):
    meant = {"LISTEN_PID": "1", "LISTEN_FDS": "1", "WATCHDOG_PID": "1", "WATCHDOG_USEC": "1000"}
    for name, value in (meant | {"NOTIFY_SOCKET": manager.address}).items():
        monkeypatch.setenv(name, value)
    with tensord.launch() as store:
        assert store.keys() == []
    assert manager.pending() == []
    daemon = start_daemon(f"{folder}/s")
    tensord.connect(daemon.socket).close()
    assert_clean_exit(daemon)
    assert [message for message in manager.pending() if "WATCHDOG" in message] == []


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_client_that_comes_during_a_restart_waits_and_is_served(folder, listener, stop):
    fill_state(folder)
    path, options = listener.getsockname(), ("--state-dir", f"{folder}/state")
    with inheriting(listener, *options) as first, tensord.connect(path) as store:
        old = store["kept"]["x"]
        first.send_signal(stop)
        first.wait()
        with pytest.raises(tensord.Disconnected):
            store.keys()
    code = "print(); store = tensord.connect(sys.argv[1]); print(store.pid, store.keys())"
    with python(code, path) as client:
        client.stdout.readline()
        wait_until_asleep(client.pid)
        with inheriting(listener, *options) as second:
            assert client.stdout.readline() == f"{second.pid} ['kept']\n"
            assert_clean_exit(second)
    assert old.all()


def test_a_daemon_leaves_alone_the_socket_that_replaced_its_own(daemon):
    os.unlink(daemon.socket)
    with socket.socket(socket.AF_UNIX) as unit:
        unit.bind(daemon.socket)
        daemon.terminate()
        assert daemon.wait(PATIENCE) == 0
    assert Path(daemon.socket).is_socket()


# Notification


@pytest.mark.parametrize("prefix", ["", "@"], ids=["path", "abstract"])
def test_it_reports_ready_then_its_figures_then_stopping(folder, listener, prefix):
    manager = Manager(f"{prefix}{folder}/notify")
    with manager.socket, inheriting(listener, "--memory", "1GiB", env=manager.env) as daemon:
        status = "0 names, 0 clients, 0 bytes of 1.0 GiB used"
        assert manager.next() == {"READY": "1", "STATUS": status}
        with tensord.connect(listener.getsockname()) as store:
            store.put("x", {"x": np.ones(MIB, np.uint8)})
            wanted = {"STATUS": "1 name, 1 client, 1.0 MiB of 1.0 GiB used"}
            wait_until(lambda: manager.next() == wanted)
            assert_clean_exit(daemon)
        assert manager.pending() == [{"STOPPING": "1", "STATUS": "Stopping"}, {"STATUS": ""}]


def test_it_asks_for_time_to_load_and_to_save_and_is_ready_only_between(folder, listener, manager):
    fill_state(folder)
    # A full pipe for its log holds it at the end of the load.
    reading, writing = os.pipe()
    size = os.write(writing, bytes(fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ)))
    options = "--state-dir", f"{folder}/state"
    with inheriting(listener, *options, env=manager.env, stderr=writing) as daemon:
        more_time = {"EXTEND_TIMEOUT_USEC": "600000000"}
        assert manager.next() == {"STATUS": "Loading the state folder"} | more_time
        assert manager.next() == more_time
        os.read(reading, size)
        assert manager.until("READY")["STATUS"].startswith("1 name, 0 clients, 64.0 MiB")
        daemon.terminate()
        saving = {"STOPPING": "1", "STATUS": "Saving to the state folder"}
        assert manager.next() == saving | more_time
        assert daemon.wait(PATIENCE) == 0
    os.close(reading)
    os.close(writing)


def test_it_is_never_ready_if_the_state_folder_is_damaged(folder, listener, manager):
    fill_state(folder)
    (file,) = Path(folder, "state").iterdir()
    os.truncate(file, MIB)
    with inheriting(listener, "--state-dir", file.parent, env=manager.env) as daemon:
        assert file.name in daemon.stderr.read()
        assert daemon.wait() == 1
    assert [message for message in manager.pending() if "READY" in message] == []


def test_it_feeds_the_watchdog_and_serves_though_the_manager_does_not_read(listener, manager):
    with inheriting(listener, env=manager.env | {"WATCHDOG_USEC": "1000"}) as daemon:
        assert "READY" in manager.next()
        assert [manager.next() for _ in range(3)] == [{"WATCHDOG": "1"}] * 3
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as filler, suppress(BlockingIOError):
            while filler.sendto(b"FILLER=1", socket.MSG_DONTWAIT, manager.address):
                pass
        with tensord.connect(listener.getsockname()) as store:
            assert store.keys() == []
        daemon.terminate()
        manager.until("STOPPING")
        assert daemon.wait(PATIENCE) == 0
        assert manager.pending() in ([], [{"STATUS": ""}])


@pytest.mark.plain_build  # a sanitizer has threads of its own
def test_without_a_watchdog_an_idle_daemon_never_wakes(folder, listener, manager):
    def switches():
        threads = Path(f"/proc/{daemon.pid}/task").glob("*/status")
        return [re.findall(r"ctxt_switches.*", thread.read_text()) for thread in threads]

    with inheriting(listener, "--state-dir", f"{folder}/state", env=manager.env) as daemon:
        manager.until("READY")
        with tensord.connect(listener.getsockname()):
            assert manager.next()["STATUS"].startswith("0 names, 1 client")
            wait_until_steady(switches, 2.5)  # longer than any of its timers' periods
            assert manager.pending() == []


# Logs


@pytest.mark.parametrize("is_journal", [True, False])
def test_only_the_journal_gets_priorities(folder, is_journal):
    path = f"{folder}/s\n<0>"
    with Path(folder, "log").open("a") as log:
        stream = os.fstat(log.fileno())
        env = os.environ | {"JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino + (not is_journal)}"}
        with running(DAEMON, "--socket", path, stderr=log, env=env) as daemon:
            wait_until(lambda: os.fstat(log.fileno()).st_size)
            with socket.socket(socket.AF_UNIX) as client:
                client.connect(path)
                client.sendall(b"\xff" * 8)
                wait_until(lambda: "no longer serving" in Path(log.name).read_text())
            subprocess.run([DAEMON, "--socket", path], stderr=log, env=env)
            daemon.terminate()
            assert daemon.wait(PATIENCE) == 0
    starts = [
        f'<6>listening on "{folder}/s\\x0a<0>"',
        "<4>no longer serving",
        "<3>another daemon already serves",
    ]
    for line, start in zip(Path(log.name).read_text().splitlines(), starts, strict=True):
        assert line.startswith(start if is_journal else f"tensord: {start[3:]}")


# The installed files

UNITS = {"system": "lib/systemd/system", "user": "share/systemd/user"}


@pytest.fixture
def prefix(folder):
    """With a space in it, and open to other users."""
    os.chmod(folder, 0o755)
    prefix = Path(folder, "my prefix")
    command = ["make", "-s", "install-systemd", f"PREFIX={prefix}", "DESTDIR="]
    subprocess.run(command, cwd=ROOT, check=True, env={"PATH": os.environ["PATH"]})
    subprocess.run(["install", "-D", DAEMON, prefix / "bin/tensord"], check=True)
    return prefix


def settings(prefix, scope):
    text = "".join(unit.read_text() for unit in (prefix / UNITS[scope]).iterdir())
    return dict(re.findall(r"^(\w+)=(.*)", text, re.MULTILINE))


def command_of(unit, state):
    words = shlex.split(unit["ExecStart"].replace("$TENSORD_OPTIONS", ""))
    return [word.replace("${STATE_DIRECTORY}", str(state)) for word in words]


@needs("systemd-analyze")
@pytest.mark.parametrize("scope", UNITS)
def test_units_verify(prefix, folder, scope):
    units = sorted((prefix / UNITS[scope]).iterdir())
    done = subprocess.run(
        ["systemd-analyze", f"--{scope}", "--man=no", "verify", *units],
        env=os.environ | {"XDG_RUNTIME_DIR": folder},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "tensord" not in done.stderr  # it also remarks on the machine's own units


def test_hardening_hides_neither_gpus_nor_clients(prefix):
    harmful = {"PrivateDevices", "DevicePolicy", "DeviceAllow", "ProtectClock", "ProcSubset"}
    harmful |= {"PrivateUsers", "PrivatePIDs", "ProtectProc", "DynamicUser"}
    unit = settings(prefix, "system")
    assert harmful & set(unit) == set()
    assert unit["SystemCallFilter"] == "@system-service"


@needs("systemd-socket-activate")
def test_connect_finds_the_user_unit(prefix, folder):
    unit = settings(prefix, "user")
    path = Path(unit["ListenStream"].replace("%T", folder).replace("%U", str(os.geteuid())))
    path.parent.mkdir(int(unit["DirectoryMode"], 8))
    with activator([path], *command_of(unit, f"{folder}/state")) as daemon:
        with tensord.connect() as store:
            assert store.pid == daemon.pid
        assert_clean_exit(daemon)


@needs("systemd-socket-activate")
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root to become another user")
@pytest.mark.parametrize("is_shared", [True, False])
def test_the_system_unit_admits_its_group_whatever_the_mode(prefix, folder, manager, is_shared):
    """Root listens and another user serves, as under systemd."""
    service, member, outsider = 61001, 61002, 61003
    state = Path(folder, "state")
    state.mkdir(0o700)
    os.chown(state, service, service)
    os.chmod(manager.address, 0o777)
    *command, option, _ = command_of(settings(prefix, "system"), state)
    command += [option, str(service)] * is_shared
    become = ["setpriv", f"--reuid={service}", f"--regid={service}", "--clear-groups"]
    code = """
        user, *groups = map(int, sys.argv[2:])
        os.setgroups(groups), os.setgid(user), os.setuid(user)
        try:
            print(tensord.connect(sys.argv[1]).put("x", {"x": np.ones(3)})["x"].sum())
        except PermissionError as error:
            print(error)
    """
    path = f"{folder}/s"
    notify = f"--setenv=NOTIFY_SOCKET={manager.address}"
    with activator([path], notify, *become, *command) as daemon:
        os.chmod(path, 0o666)
        refusal = "is neither" if is_shared else "without --allow-group"
        assert refusal in output_of(code, path, outsider)
        assert ("3.0" if is_shared else refusal) in output_of(code, path, member, service)
        assert output_of(code, path, service) == "3.0"
        manager.until("READY")
        manager.pending()
        assert_clean_exit(daemon)
    assert [file.stat().st_uid for file in state.iterdir()] == [service]


@needs("mandoc")
@pytest.mark.parametrize("page", sorted(ROOT.glob("systemd/man/*.1")), ids=lambda page: page.name)
def test_man_pages_lint(page):
    done = subprocess.run(["mandoc", "-Tlint", "-Wwarning", page], capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_every_option_is_documented():
    usage = subprocess.run([DAEMON, "--help"], capture_output=True, text=True).stdout
    options = set(re.findall(r"--([a-z-]+)", usage))
    man_page = (ROOT / "systemd/man/tensord.1").read_text()
    assert set(re.findall(r"^\.It Fl -([a-z-]+)", man_page, re.MULTILINE)) == options
    assert options <= set(re.findall(r"`--([a-z-]+)", (ROOT / "docs/operations.md").read_text()))
