"""Short runs of `make chaos` and `make soak`, and proof that their model notices what it should."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import tensord
from chaos import rows, world
from chaos.ledger import Ledger
from support import ROOT


def chaos(*options, **variables):
    paths = os.pathsep.join([str(ROOT / "tests"), str(Path(tensord.__file__).parent.parent)])
    command = [sys.executable, "-m", "chaos", *map(str, options)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    env = os.environ | variables | {"PYTHONPATH": paths}
    with subprocess.Popen(command, env=env, start_new_session=True, **pipes) as conductor:
        try:
            output, _ = conductor.communicate()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(conductor.pid, signal.SIGKILL)
    assert conductor.returncode == 0, output
    return output


def test_clients_that_meet_faults_and_daemons_that_are_killed():
    assert "3 daemon kills" in chaos("--faults", 200, "--daemon-kills", 3)


@pytest.mark.plain_build
def test_memory_stays_flat():
    assert "daemon heap, by quarter" in chaos("--soak-seconds", 20)


def tear_a_row(store, ledger):
    store["small"]["wide"][7, 3] += 1


def apply_half_a_write(store, ledger):
    with ledger.tables["small"].writing(2) as write:
        places, values = world.table_rows("small", 2, write)
        store["small"][places[:5]] = rows.make(values["tag"][:5], world.TABLES["small"][1])


def lose_a_put(store, ledger):
    with ledger.names["cpu"].writing(1):
        pass


def lose_an_item(store, ledger):
    with ledger.queue.appending(1, 1):
        pass


def repeat_an_item(store, ledger):
    with ledger.queue.appending(1, 1):
        for _ in range(2):
            store["queue"].put(*world.own_rows(1, 0))


def swap_a_row(store, ledger):
    with ledger.logs["cpu"].appending(1, 1):
        ledger.logs["cpu"].begun[1] += 1
        store["log cpu"].add(rows.make(rows.tags(1, 1, np.int64(0)), world.LOG_WIDTH))


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (tear_a_row, "a row is torn"),
        (apply_half_a_write, "parts of writes"),
        (lose_a_put, "write 1 of seat 1 is lost"),
        (lose_an_item, "1 items are lost"),
        (repeat_an_item, "came twice"),
        (swap_a_row, "of seat 1 are lost"),
    ],
)
def test_the_audit_notices(daemon, folder, damage, complaint):
    Path(folder, "files").mkdir()
    shared = world.World(daemon.socket, Path(folder), ("cpu",), Ledger())
    world.create(shared)
    damage(tensord.connect(daemon.socket), shared.ledger)
    with pytest.raises(AssertionError, match=complaint):
        world.audit(shared)
