"""The examples, run as a user runs them."""

import gzip
import os
import re
import signal
import struct
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import tensord
from support import DAEMON, PATIENCE, ROOT, is_running, wait_until

# Beside the daemon under test, so that a sanitizer run checks it too.
READER = Path(os.environ.get("TENSORD_DAEMON") or ROOT / "build/tensord").with_name("read_store")
IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
ENDLESS = 10**9


def idx(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def idx_files(rows=200):
    """Noise, with one bright line whose place is the class."""
    files = {}
    for seed, part in enumerate(["train", "t10k"]):
        labels = np.arange(rows) % 7
        images = np.random.default_rng(seed).integers(64, size=(rows, 28, 28))
        images[np.arange(rows), 2 * labels] = 255
        files[f"{part}-images-idx3-ubyte"] = idx(images)
        files[f"{part}-labels-idx1-ubyte"] = idx(labels)
    return files


def write(folder, files, pattern="{}", pack=bytes):
    for name, content in files.items():
        path = folder / pattern.format(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pack(content))
    return folder


def processes_naming(text):
    found = {}
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if text.encode() in (command := path.read_bytes()):
                found[int(path.parent.name)] = command.decode().replace("\0", " ")
    return found


@contextmanager
def demo(data, *options, steps=100):
    """However it ends, it must leave no process and no file behind."""
    command = [sys.executable, ROOT / "examples/demo.py", "--daemon", DAEMON, "--reader", READER]
    command += [data, "--steps", str(steps), *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()
    assert not processes_naming(os.environ["TMPDIR"])
    assert not os.listdir(os.environ["TMPDIR"])


def run_demo(data, *options):
    with demo(data, *options) as process:
        output, errors = process.communicate(timeout=2 * PATIENCE)
    return process.returncode, output, errors


def error_of_demo(data, *options):
    status, _, errors = run_demo(data, *options)
    assert status == 1
    (line,) = errors.splitlines()
    return line


def figure(label, output):
    return float(re.search(rf"{label} +([\d,.]+)", output)[1].replace(",", ""))


@pytest.mark.parametrize(
    ("pattern", "pack"),
    [
        ("{}", bytes),
        ("{}.gz", gzip.compress),
        ("{}.gz", bytes),
        ("FashionMNIST/raw/{}", bytes),
        ("{0}/{0}", bytes),
    ],
)
def test_demo_learns(tmp_path, pattern, pack):
    status, output, errors = run_demo(write(tmp_path / "my data", idx_files(), pattern, pack))
    assert (status, errors) == (0, "")
    assert "matches its source" in output
    assert figure("Test accuracy:", output) > 95
    assert figure("Batches a second:", output) > 0


def test_demo_runs_on_one_row(tmp_path):
    status, _, errors = run_demo(write(tmp_path, idx_files(1)))
    assert (status, errors) == (0, "")


@pytest.mark.plain_build
def test_demo_holds_one_copy(tmp_path):
    _, output, _ = run_demo(write(tmp_path, idx_files(20_000)))
    one_copy = figure("one copy of the data is", output)
    assert one_copy <= figure("Shared memory:", output) < 1.5 * one_copy


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        (LABELS, None, "no such file"),
        (IMAGES, lambda good: good[:-1], "its header says"),
        (IMAGES, lambda good: good[:9], "not an idx file"),
        (IMAGES, lambda good: gzip.compress(good)[:500], "cannot be read"),
        (IMAGES, lambda good: gzip.compress(good)[:10] + b"\xff" * 99, "cannot be read"),
        (IMAGES, lambda _: b"<html>404 Not Found</html>", "not an idx file"),
        (IMAGES, lambda _: idx(np.zeros(200)), "not an idx file of images"),
        (IMAGES, lambda _: idx(np.zeros((200, 32, 32))), "(32, 32)"),
        (IMAGES, lambda _: idx(np.zeros((0, 28, 28))), "no rows"),
        (LABELS, lambda _: idx(np.zeros(199)), "199 labels"),
        (LABELS, lambda _: idx(np.full(200, 26)), "label 26"),
    ],
)
def test_demo_names_a_bad_file(tmp_path, name, spoil, cause):
    files = idx_files()
    good = files.pop(name)
    if spoil:
        files[name] = spoil(good)
    line = error_of_demo(write(tmp_path, files))
    assert line.startswith(f"demo: {tmp_path / name}: ")
    assert cause in line


@pytest.mark.parametrize("option", ["--daemon", "--reader"])
def test_demo_names_a_missing_program(tmp_path, option):
    missing = tmp_path / "missing"
    assert str(missing) in error_of_demo(write(tmp_path, idx_files()), option, missing)


def started(folder, word):
    """The pid of the demo's child that has `word` in its command, once all four run."""
    wait_until(lambda: len(processes_naming(folder)) == 4)
    return next(pid for pid, command in processes_naming(folder).items() if word in command)


@pytest.mark.parametrize("victim", ["--rank 1", "--stay", "--socket"])
def test_demo_stops_when_a_process_dies(tmp_path, folder, victim):
    with demo(write(tmp_path, idx_files()), steps=ENDLESS) as process:
        os.kill(started(folder, victim), signal.SIGKILL)
        _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 1
    assert "ended early" in errors
    assert "Traceback" not in errors


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_demo_cleans_up_when_interrupted(tmp_path, folder, number):
    with demo(write(tmp_path, idx_files()), steps=ENDLESS) as process:
        started(folder, "--stay")
        process.send_signal(number)
        _, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, errors) == (128 + number, "")


def test_reader_computes_what_numpy_does(daemon):
    images = np.random.default_rng(0).integers(256, size=(90, 5, 3), dtype=np.uint8)
    with tensord.connect(daemon.socket) as store:
        missing = subprocess.run([READER, daemon.socket], capture_output=True, text=True)
        assert missing.returncode == 1
        assert "train" in missing.stderr
        store.put("train", {"image": images, "label": np.arange(90) % 3}, [90])
        output = subprocess.check_output([READER, daemon.socket], text=True)
    assert f"mean pixel {images.mean():.2f}; {images[::3].mean():.2f} in the 30 rows" in output


@contextmanager
def torchrun(daemon, data, checkpoint, epochs):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2", ROOT / "examples/ddp.py"]
    command += [checkpoint, "--data", data, "--epochs", str(epochs)]
    env = os.environ | {"TENSORD_SOCKET": daemon.socket, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()  # torchrun passes it on to its ranks


def train_to_the_end(*arguments):
    with torchrun(*arguments) as process:
        output, _ = process.communicate(timeout=4 * PATIENCE)
    assert process.returncode == 0
    return output.splitlines()


@pytest.mark.parametrize("example", ["ddp", "cluster_torchrun"])
def test_no_thread_of_gloo_is_left_to_abort_the_exit(daemon, tmp_path, example):
    code = f"""
import atexit, os, time

@atexit.register  # first, so that it runs after tensord has ended its own groups
def check():
    end = time.monotonic() + {PATIENCE}  # a thread that has been joined may be listed for a moment
    while "gloo" in os.popen(f"cat /proc/{{os.getpid()}}/task/*/comm").read():
        if time.monotonic() > end:
            os._exit(1)

import {example}
{example}.main()
"""
    command = [sys.executable, "-c", code, tmp_path / "run.pt", "--epochs", "1"]
    if example == "ddp":
        command += ["--data", write(tmp_path / "data", idx_files(256))]
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    env = os.environ | alone | {"TENSORD_SOCKET": daemon.socket, "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, cwd=ROOT / "examples", env=env, check=True, timeout=4 * PATIENCE)


def test_ddp_resumes_to_the_weights_of_an_unbroken_run(daemon, tmp_path):
    rows = 59 * 128 + 1  # so that an epoch's last two steps shrink, and neither is saved
    data = write(tmp_path / "data", idx_files(rows))
    broken, unbroken = tmp_path / "broken.pt", tmp_path / "unbroken.pt"
    with tensord.connect(daemon.socket) as store, torchrun(daemon, data, broken, ENDLESS) as run:
        assert any(line.startswith("epoch 1,") for line in run.stdout)
        ranks = {client["pid"] for client in store.stats()["clients"]} - {os.getpid()}
        assert len(ranks) == 2
        for pid in [run.pid, *ranks]:
            with suppress(ProcessLookupError):  # a rank does not outlive the other for long
                os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, ranks)))
    position = torch.load(broken)["loader"]
    assert 0 < position["rows"] < rows

    epochs = position["epoch"] + 2
    resumed, whole = (train_to_the_end(daemon, data, path, epochs) for path in (broken, unbroken))
    assert len(resumed) < len(whole)
    assert resumed == whole[-len(resumed) :]
    assert figure("Test accuracy:", whole[-1]) > 95
    models = (torch.load(path)["model"] for path in (broken, unbroken))
    torch.testing.assert_close(*models, rtol=0, atol=0)


def test_particles():
    output = subprocess.check_output([sys.executable, ROOT / "examples/particles.py"], text=True)
    assert "exactly as one does" in output


@pytest.mark.timeout(1200)  # a minute of work, which a busy machine stretches
def test_dqn_learns(tmp_path):
    picture = tmp_path / "curve.png"
    command = [sys.executable, ROOT / "examples/dqn.py", picture]
    output = subprocess.check_output(command, text=True)
    assert figure("first", output) < 50  # of 500; acting at random gives about 22
    assert figure("best", output) > 150  # not the last, since DQN may forget again
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_python_samples_the_steps_that_c_wrote(daemon, store):
    command = [READER.with_name("write_steps"), daemon.socket]
    outputs = [subprocess.check_output(command, text=True) for _ in range(2)]
    buffer = store["walks"]
    assert len(buffer) == sum(figure("added", output) for output in outputs)
    assert (buffer.rows().previous == -1).sum() == 200

    windows = buffer.sample(500, length=8)
    obs, next_obs = windows["obs"], windows["next_obs"]
    assert (obs.shape, obs.dtype) == ((500, 8), np.int32)
    assert np.array_equal(next_obs, obs + windows["action"])
    assert np.array_equal(next_obs[:, :-1], obs[:, 1:])
    assert np.array_equal(windows["reward"], next_obs == 5)
    assert not (windows["terminated"] | windows["truncated"])[:, :-1].any()
