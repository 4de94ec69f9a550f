"""The memory that eight readers of one store take. Run as a program, this is one of them."""

import re
import sys
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE, Popen

import numpy as np

import tensord

READERS = 8
GIB = 1 << 30
ROW_BYTES = 4096
TARGET = 1.1


def read(socket: str) -> None:
    """Pauses for a measurement when it is idle, and when it has read everything both ways."""
    store = tensord.connect(socket)

    def load() -> tensord.TensorDict:
        data = store.zeros({"x": np.zeros(ROW_BYTES // 8)}, [GIB // ROW_BYTES])
        np.random.default_rng(0).random(out=data["x"])
        return data

    input("idle\n")
    data = store.get_or_create("data", load)
    mapped = data["x"].sum()
    gathered = 0
    for batch in store.loader("data", 256, shuffle=True):
        gathered += batch["x"].sum()
    if not np.isclose(gathered, mapped, rtol=1e-9):
        sys.exit("the batches differ from their source")
    input("done\n")


def _pss(pid: int) -> int:
    smaps = Path(f"/proc/{pid}/smaps").read_text()
    return 1024 * sum(map(int, re.findall(r"\nPss: +(\d+)", smaps)))


def measure() -> bool:
    """Prints a line, and returns whether the target is met."""
    with tensord.launch(memory=2 * GIB) as store, ExitStack() as cleanup:
        command = [sys.executable, __file__, store.socket]
        readers = [
            cleanup.enter_context(Popen(command, stdin=PIPE, stdout=PIPE, bufsize=0))
            for _ in range(READERS)
        ]
        totals = []
        for _ in ("idle", "done"):
            if not all(reader.stdout.readline() for reader in readers):
                raise RuntimeError("a reader has failed")
            stats = store.stats()
            batches = stats["used_bytes"] - stats["named_bytes"]
            totals.append(sum(_pss(process.pid) for process in [store, *readers]) - batches)
            for reader in readers:
                reader.stdin.write(b"\n")
    taken = (totals[1] - totals[0]) / GIB
    print(
        f"Eight readers of 1 GiB and their daemon: {taken:.3f} GiB of PSS, less the idle "
        f"interpreters and {batches / 2**20:.0f} MiB of batches (target {TARGET} GiB).\n",
        flush=True,
    )
    return taken <= TARGET


if __name__ == "__main__":
    read(sys.argv[1])
