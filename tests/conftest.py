"""Real daemons for the tests, and a check that each test gives back all that it took."""

import gc
import os
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, settings

import tensord
from support import Footprint, assert_clean_exit, start_daemon, wait_until

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and every process that a test starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

collect_ignore = ["gpu"]  # cuda/test_builds.py runs it, in a process with the stand-in driver


@pytest.fixture(autouse=True)
def _own_folder(monkeypatch):
    """Keeps every test away from the user's own daemon. Short, since a socket's path must be."""
    with tempfile.TemporaryDirectory(prefix="td", dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        for name in ("TENSORD_SOCKET", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"):
            monkeypatch.delenv(name, raising=False)
        yield folder


@pytest.fixture
def folder(_own_folder):
    return _own_folder


@pytest.fixture
def daemon(folder):
    """A daemon in the foreground. Unless the test has killed it, it must stop cleanly."""
    process = start_daemon(os.path.join(folder, "s"), "--memory", "2GiB")
    yield process
    assert_clean_exit(process)


def _checked_store(daemon, arrays, request):
    gc.collect()
    ours = Footprint.of(os.getpid())
    with tensord.connect(daemon.socket, arrays) as store:
        yield store
    del store
    if daemon.poll() is not None or getattr(request.node, "failed", False):
        return  # a traceback keeps the test's handles alive
    request.node.funcargs.clear()
    gc.collect()
    with tensord.connect(daemon.socket) as observer:
        for name in observer:
            del observer[name]

        def leaks():
            stats = observer.stats()
            return stats["used_bytes"], stats["blocks"], len(stats["clients"]) - 1

        wait_until(lambda: leaks() == (0, 0, 0), lambda: f"bytes, blocks, clients left: {leaks()}")
        theirs = Footprint.of(daemon.pid)
        assert theirs.sockets == daemon.idle.sockets + 1
        assert theirs.lanes == 1

    # The thread that reads the last replies may still be unmapping.
    wait_until(
        lambda: Footprint.of(os.getpid()) <= ours, lambda: f"left: {Footprint.of(os.getpid())}"
    )


@pytest.fixture
def store(daemon, request):
    """A connection with numpy leaves. A leaked descriptor, mapping or block fails the test."""
    yield from _checked_store(daemon, "numpy", request)


@pytest.fixture
def torch_store(daemon, request):
    yield from _checked_store(daemon, "torch", request)


def pytest_collection_finish():
    gc.freeze()  # or each leak check would spend its time on torch's objects


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.failed = getattr(item, "failed", False) or report.failed
    return report
