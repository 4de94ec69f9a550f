"""Each way to install tensord, from a copy of the tracked files."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import tensord
from manual import DOCS, blocks, c_functions
from support import ROOT

pytestmark = pytest.mark.plain_build

# Nothing may lead back to the checkout, or to the make that runs the tests.
INHERITED = ("PYTHONPATH", "TENSORD_", "MAKE", "MFLAGS", "VENV", "DESTDIR", "PREFIX")
# Only the wheel is optimised, since that takes most of a build's time.
QUICK = {"CFLAGS": "-O0"}
PREFIX = "/opt/tensord"

USE = """
import sys, numpy as np, tensord
assert tensord.__file__.startswith(sys.prefix), tensord.__file__
with tensord.launch() as store:
    td = store.put("data", {"x": np.arange(10)}, [10])
    print(tensord.stack(td[[7, 1, 4, 2]].split(2))["x"].tolist())
"""

CALLER = """
int main(void) {
    tensord_store *store;
    tensord_value *named;
    tensord_replay *buffer;
    double errors[256];
    for (int at = 0; at < 256; at++) errors[at] = 2;
    return tensord_connect(NULL, &store) || feed(store) ||
           tensord_get(store, "replay", NULL, &named) || tensord_replay_open(named, &buffer) ||
           learn(buffer, errors);
}
"""


def run(*command, cwd=None, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith(INHERITED)}
    done = subprocess.run(command, cwd=cwd, env=env | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_source(folder):
    for name in run("git", "ls-files", "-z", cwd=ROOT).split("\0")[:-1]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


def needed_libraries(binary):
    return " ".join(re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "--dynamic", binary)))


def assert_pip_installs(what, source, tmp_path):
    """Into a new environment, which must then work with the source gone."""
    venv = tmp_path / "new venv"
    python = venv / "bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-compile", what, cwd=source, **QUICK)
    if source:
        shutil.rmtree(source)
    assert run(python, "-c", USE, cwd=tmp_path) == "[[7, 1], [4, 2]]\n"
    assert run(venv / "bin/tensord", "--version") == f"tensord {tensord.__version__}\n"


@pytest.fixture
def source(tmp_path):
    return copy_source(tmp_path / "source")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = copy_source(tmp_path_factory.mktemp("source"))
    run("make", "wheel", cwd=source)
    (built,) = (source / "dist").iterdir()
    moved = built.rename(tmp_path_factory.mktemp("wheel") / built.name)
    shutil.rmtree(source)
    return moved


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """PREFIX inside DESTDIR."""
    source = copy_source(tmp_path_factory.mktemp("source"))
    stage = tmp_path_factory.mktemp("stage")
    run("make", "install", f"PREFIX={PREFIX}", f"DESTDIR={stage}", cwd=source, **QUICK)
    shutil.rmtree(source)
    return stage / PREFIX[1:]


def pkg_config(installed, *options):
    command = ["pkg-config", f"--define-variable=prefix={installed}", *options, "tensord"]
    return shlex.split(run(*command, PKG_CONFIG_PATH=f"{installed}/lib/pkgconfig"))


def test_pip_installs_a_folder(source, tmp_path):
    assert_pip_installs(".", source, tmp_path)


def test_pip_installs_from_git(source, tmp_path):
    nobody = {"GIT_CONFIG_GLOBAL": os.devnull}
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        run("git", *words, cwd=source, **nobody)
    assert_pip_installs(f"git+file://{source}", source, tmp_path)


def test_pip_installs_the_sdist(source, tmp_path):
    run(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, cwd=source)
    (sdist,) = tmp_path.glob("tensord-*.tar.gz")
    assert_pip_installs(sdist, source, tmp_path)


def test_pip_installs_the_wheel(wheel, tmp_path):
    assert_pip_installs(wheel, None, tmp_path)


def test_wheel_is_self_contained(wheel, tmp_path):
    assert wheel.name.startswith(f"tensord-{tensord.__version__}-cp311-abi3-")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    package = tmp_path / "tensord"
    assert (package / "py.typed").exists()
    assert (package / "_native.pyi").exists()
    for binary in ("_daemon", "_native.abi3.so"):
        needed = needed_libraries(package / binary)
        assert "libc.so" in needed
        assert not re.search("libuv|msgpack|xxhash|python|tensord", needed)


def test_make_install_honours_prefix_and_destdir(installed):
    stage = installed.parent.parent
    assert {str(path.relative_to(installed)) for path in stage.rglob("*") if path.is_file()} == {
        "bin/tensord",
        "include/tensord.h",
        "include/tensord_types.h",
        "lib/libtensord.a",
        "lib/libtensord.so",
        "lib/libtensord.so.0",
        "lib/pkgconfig/tensord.pc",
        "lib/systemd/system/tensord.service",
        "lib/systemd/system/tensord.socket",
        "lib/sysusers.d/tensord.conf",
        "share/man/man1/tensorctl.1",
        "share/man/man1/tensord.1",
        "share/systemd/user/tensord.service",
        "share/systemd/user/tensord.socket",
    }
    for service in installed.rglob("*.service"):
        assert f'ExecStart="{PREFIX}/bin/tensord" ' in service.read_text()
    assert f"prefix={PREFIX}\n" in (installed / "lib/pkgconfig/tensord.pc").read_text()
    assert pkg_config(installed, "--modversion") == [tensord.__version__]


@pytest.mark.parametrize("static", [False, True], ids=["shared", "static"])
def test_example_builds_with_pkg_config(installed, tmp_path, monkeypatch, static):
    program = tmp_path / "read_store"
    flags = pkg_config(installed, "--cflags", "--libs", *["--static"] * static)
    run("cc", ROOT / "examples/read_store.c", *["-static"] * static, *flags, "-o", program)
    assert ("libtensord.so.0" in needed_libraries(program)) != static

    monkeypatch.setenv("TENSORD_DAEMON", str(installed / "bin/tensord"))
    with tensord.launch() as store:
        data = {"image": np.full((9, 4), 3, np.uint8), "label": np.arange(9)}
        store.put("train", data, [9])
        output = run(program, store.socket, LD_LIBRARY_PATH=str(installed / "lib"))
    assert output.startswith("mean pixel 3.00")


def test_the_manual_installs_and_builds_its_first_program(source, tmp_path):
    page = (DOCS / "c.md").read_text()
    (source / "program.c").write_text(blocks(page, "c")[0])
    (commands,) = blocks(page, "sh install")
    output = run("sh", "-ec", commands, cwd=source, HOME=str(tmp_path), **QUICK)
    assert output.endswith("\n6\n")


def test_the_manuals_other_c_examples_run(installed, store, tmp_path):
    _, *functions = blocks((DOCS / "c.md").read_text(), "c")
    (tmp_path / "main.c").write_text("\n".join(["#include <tensord.h>", *functions, CALLER]))
    flags = pkg_config(installed, "--cflags", "--libs")
    run("cc", "-Wall", "-Werror", "main.c", *flags, cwd=tmp_path)  # also if one is not called

    store.put("train", {"x": np.arange(1000)}, [1000])
    buffer = store.replay_buffer("replay", 10, sampler="prioritized")
    buffer.add({"x": 0}, priority=5.0)
    run(tmp_path / "a.out", LD_LIBRARY_PATH=str(installed / "lib"), TENSORD_SOCKET=store.socket)
    assert sorted(tensord.cat(list(store["batches"]))["x"]) == list(range(1000))
    assert buffer.rows().priorities.tolist() == [2.0]


@pytest.mark.parametrize(
    ("library", "table"), [("libtensord.so", "--dynamic"), ("libtensord.a", "--extern-only")]
)
def test_libraries_export_what_the_header_declares(installed, library, table):
    symbols = run("nm", "--defined-only", table, installed / "lib" / library)
    declared = set(c_functions((installed / "include/tensord.h").read_text()))
    assert set(re.findall(r"^\w+ \w (\S+)$", symbols, re.MULTILINE)) == declared


@pytest.mark.parametrize(
    ("compiler", "name", "standard"), [("cc", "main.c", "c11"), ("c++", "main.cpp", "c++11")]
)
def test_header_is_standard(installed, tmp_path, compiler, name, standard):
    (tmp_path / name).write_text(
        "#include <tensord.h>\nint main(void) { return tensord_dtype_size(TENSORD_INT8) - 1; }\n"
    )
    strict = [f"-std={standard}", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    run(compiler, *strict, name, *pkg_config(installed, "--cflags", "--libs"), cwd=tmp_path)
    run(tmp_path / "a.out", LD_LIBRARY_PATH=str(installed / "lib"))
