"""Stores Fashion-MNIST once. Two Python workers train on it while a C program reads it."""

import argparse
import os
import re
import select
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen

import numpy as np

import fashion_mnist
import tensord
import worker

WORKERS = 2
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


# Acted on only while waiting, so that none can come between starting a process and noting it.
signals: list[int] = []


@contextmanager
def running(*command: object, stderr: int | None = None) -> Iterator[Popen[str]]:
    """In a session of its own, so that Ctrl-C reaches only the demo, which then cleans up."""
    with Popen(
        [str(word) for word in command],
        stdin=PIPE,
        stdout=PIPE,
        stderr=stderr,
        text=True,
        env=os.environ | ONE_THREAD,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def first_lines(processes: dict[str, Popen[str]]) -> dict[str, str]:
    """Waits for a line from each, and stops the demo as soon as one of them dies."""
    names = {process.stdout: name for name, process in processes.items()}
    lines: dict[str, str] = {}
    while len(lines) < len(processes):
        if signals:
            sys.exit(128 + signals[0])
        for pipe in select.select(names, [], [], 0.1)[0]:
            name, line = names[pipe], pipe.readline()
            if not line:
                sys.exit(f"demo: {name} ended early, with status {processes[name].wait()}")
            lines[name] = line.strip()
    return lines


def shared_bytes(pid: int) -> int:
    """The PSS of tensord's memory: a page that n processes map counts 1/n in each."""
    smaps = Path(f"/proc/{pid}/smaps").read_text()
    return 1024 * sum(map(int, re.findall(r"/memfd:tensord.*?\nPss: +(\d+)", smaps, re.DOTALL)))


def store_dataset(store: tensord.Store, folder: Path) -> int:
    """Returns the size of one copy."""
    train, test = fashion_mnist.load(folder, "train"), fashion_mnist.load(folder, "t10k")
    train["held_out"] = np.arange(len(train["label"])) % 10 == 9
    store.put("train", train, batch_size=[len(train["label"])])
    store.put("test", test, batch_size=[len(test["label"])])
    return sum(array.nbytes for array in [*train.values(), *test.values()])


def run(arguments: argparse.Namespace, cleanup: ExitStack) -> None:
    socket = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tensord-")), "socket")
    daemon = cleanup.enter_context(running(arguments.daemon, "--socket", socket, stderr=STDOUT))
    greeting = first_lines({"the daemon": daemon})["the daemon"]
    if "listening" not in greeting:
        sys.exit(f"demo: the daemon did not start: {greeting}")

    store = cleanup.enter_context(tensord.connect(socket))
    one_copy = store_dataset(store, arguments.folder.expanduser())
    train, test = store["train"], store["test"]
    weights = store.put("weights", worker.initial_weights()).to_dict()
    workers = min(WORKERS, len(train))  # each needs a row
    print(f"Stored {len(train):,} training and {len(test):,} test images in daemon {daemon.pid}.")
    print(f"{workers} workers are training on {arguments.steps:,} batches each...", flush=True)

    trainer = [sys.executable, worker.__file__, socket, "--steps", arguments.steps]
    trainer += ["--world-size", workers]
    commands = {f"worker {rank}": [*trainer, "--rank", rank] for rank in range(workers)}
    commands["the C reader"] = [arguments.reader, socket, "--stay"]
    clients = {name: cleanup.enter_context(running(*words)) for name, words in commands.items()}
    reports = first_lines(clients)
    pids = [os.getpid(), daemon.pid, *(client.pid for client in clients.values())]
    memory = sum(map(shared_bytes, pids))

    print(f"The C reader: {reports.pop('the C reader')}\n")
    seconds = max(map(float, reports.values()))
    if train["held_out"].any():
        print(f"Held-out accuracy: {worker.accuracy(weights, train[train['held_out']]):.1%}")
    print(f"Test accuracy:     {worker.accuracy(weights, test):.1%}")
    print(f"Batches a second:  {workers * arguments.steps / seconds:,.0f}, training included")
    print(
        f"Shared memory:     {memory / 1e6:.1f} MB across {len(pids)} processes (PSS), with "
        f"weights and batches; one copy of the data is {one_copy / 1e6:.1f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default="/usr/share/datasets/fashion-mnist",
        help="holds the four idx files, gzipped or not (default: %(default)s)",
    )
    parser.add_argument("--daemon", default="build/tensord", metavar="PATH")
    parser.add_argument("--reader", default="build/read_store", metavar="PATH")
    parser.add_argument("--steps", type=int, default=10_000, help="batches for each worker")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: signals.append(received))
    try:
        with ExitStack() as cleanup:
            run(arguments, cleanup)
    except (fashion_mnist.DataError, tensord.Error, OSError) as error:
        sys.exit(f"demo: {error}")


if __name__ == "__main__":
    main()
