"""A long run of the same clients, in which memory must stay flat."""

import re
import time
from pathlib import Path

import numpy as np

from chaos.conductor import footprint
from chaos.ledger import SEATS
from support import MIB

SAMPLES, SPARED = 60, 2
WARM_UP_ACTIONS = 1500  # by which a client's heap has held its largest temporary
# From the second quarter's median to the last quarter's least: a leak raises the floor, whereas
# idle shared memory comes and goes. The first quarter is for pools to warm up.
ALLOWED_GROWTH = {"daemon heap": 2 * MIB, "client heap": 8 * MIB, "shared": 64 * MIB, "fds": 4}


def _resident(pid, kind):
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(re.search(rf"{kind}:\s*(\d+)", status)[1])


def _measure(conductor):
    daemon = conductor.daemon.pid
    clients = conductor.ledger.pid[:SPARED]
    return {
        "daemon heap": _resident(daemon, "RssAnon"),
        "client heap": max(_resident(pid, "RssAnon") for pid in clients),
        "shared": _resident(daemon, "RssShmem"),
        "fds": sum(footprint(pid)[0] for pid in [daemon, *clients]),
    }


def soak(conductor, seconds):
    """Two clients last throughout, and the others meet a fault twenty times a second."""
    conductor.targets = range(SPARED, SEATS)
    conductor.begin(fills_logs=True)  # since a buffer rightly grows until it is full
    while (conductor.ledger.steps[:SPARED] < WARM_UP_ACTIONS).any():
        time.sleep(0.05)
        conductor.strike()
    start, samples = time.monotonic(), []
    while len(samples) < SAMPLES:
        time.sleep(0.05)
        conductor.strike()
        if time.monotonic() - start > seconds * len(samples) / SAMPLES:
            samples.append(_measure(conductor))
    conductor.finish()
    for kind, allowed in ALLOWED_GROWTH.items():
        quarters = np.reshape([sample[kind] for sample in samples], (4, -1))
        medians = np.median(quarters, axis=1)
        unit = 1 if kind == "fds" else MIB
        print(f"{kind}, by quarter:", ", ".join(f"{each / unit:.4g}" for each in medians))
        assert quarters[3].min() - medians[1] <= allowed, f"{kind} keeps growing"
