"""The GPU suite on the stand-in, the offline bundle, and a build without the toolkit."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from importlib import metadata
from pathlib import Path

import pytest

from support import DAEMON, MIB, ROOT
from test_chaos import chaos

# Nothing may come from the make that runs the tests, least of all a sanitizer's flags.
INHERITED = ("PYTHONPATH", "TENSORD_", "MAKE", "MFLAGS", "VENV", "CFLAGS", "BUILD")
HAS_TOOLKIT = os.environ.get("NVCC", shutil.which("nvcc"))
needs_toolkit = pytest.mark.skipif(not HAS_TOOLKIT, reason="the stand-in needs the CUDA toolkit")


def run(*command, cwd=ROOT, succeeds=True, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith(INHERITED)}
    done = subprocess.run(command, cwd=cwd, env=env | variables, capture_output=True, text=True)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def standin():
    run("make", "standin", f"NVCC={HAS_TOOLKIT}")
    return ROOT / "build/standin/libcuda.so.1"


@needs_toolkit
@pytest.mark.timeout(1200)  # a whole suite, perhaps under a sanitizer
def test_the_gpu_suite_on_the_standin(standin):
    paths = {"LD_LIBRARY_PATH": str(standin.parent), "PYTHONPATH": str(ROOT / "client/python")}
    output = run(sys.executable, "-m", "pytest", "tests/gpu", TENSORD_DAEMON=DAEMON, **paths)
    assert "The driver was the stand-in" in output


@needs_toolkit
def test_chaos_on_the_standin(standin):
    output = chaos("--cuda", "--faults", 150, "--daemon-kills", 2, LD_LIBRARY_PATH=standin.parent)
    assert "2 daemon kills" in output


def bare_python(folder):
    """An interpreter that has only numpy and pytest."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    for name in ("numpy", "pytest", "pluggy", "iniconfig", "pygments", "packaging"):
        distribution = metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            (packages / top).symlink_to(distribution.locate_file(top))
    return folder / "bin/python"


@needs_toolkit
@pytest.mark.plain_build
def test_the_bundle_is_complete(standin, tmp_path):
    bundle = tmp_path / "bundle.tar.gz"
    run(sys.executable, "tests/cuda/bundle.py", standin, bundle)
    assert bundle.stat().st_size < 50 * MIB
    with tarfile.open(bundle) as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / "tensord-gpu"
    assert (folder / "python/tensordict").is_dir()
    assert not (folder / "python/torch").exists()
    python = f"PYTHON={bare_python(tmp_path / 'bare')}"

    output = run("make", "test-standin", python, cwd=folder, GPU_TRIALS="30")
    assert "The driver was the stand-in" in output
    hidden = {"cwd": folder, "succeeds": False, "CUDA_VISIBLE_DEVICES": ""}
    assert "need a GPU" in run("make", "test-gpu", python, **hidden)
    assert "needs a real GPU" in run("make", "bench-gpu", f"PYTHON={sys.executable}", **hidden)
    where = "import tensordict; print(tensordict.__file__)"
    assert str(folder) in run(sys.executable, "-c", where, PYTHONPATH=str(folder / "python"))


@pytest.mark.plain_build
def test_a_build_without_the_toolkit(tmp_path):
    package = tmp_path / "tensord"
    built = shutil.ignore_patterns("_daemon", "*.so")
    shutil.copytree(ROOT / "client/python/tensord", package, ignore=built)
    places = f"BUILD={tmp_path}/build", f"PACKAGE={package}", f"PYTHON={sys.executable}"
    assert "CUDA is left out" in run("make", "-j2", "package", "NVCC=", "CFLAGS=-O0", *places)
    code = """if True:
        import tensord
        with tensord.launch() as store:
            td = store.put("data", {"x": [5, 6]}, [2])
            try:
                td.cuda()
            except tensord.Error as error:
                print(error)
            assert td[[1]]["x"] == 6
    """
    assert "built without" in run(sys.executable, "-c", code, PYTHONPATH=str(tmp_path))
