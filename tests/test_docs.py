"""The manual's code blocks run, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

import tensord
from manual import DOCS, PAGES, blocks, fenced
from support import ROOT, assert_clean_exit, output_of, start_daemon
from test_torchrl import TORCHRL

# The words that may follow an opening fence.
KINDS = {
    "python": "a page's blocks run in order, in one new interpreter",
    "py": "they need a GPU: cuda/test_manual.py runs them on the stand-in driver",
    "diff": "the new side runs",
    "sh": "it runs, beside a daemon",
    "console": "likewise, and prints what is shown",
    "ini": "the daemon takes its options",
    "c": "test_install.py builds and runs it",
    "sh install": "test_install.py runs it",
    "sh checkout": "it would run these tests, so its targets only have to exist",
    "sh admin": "it would change the machine, so it only has to parse",
    "text": "no program",
}

# The script around each diff, by a word that only it has.
AROUND_DIFFS = {
    "DataLoader": """
import tensord, torch
dataset = torch.utils.data.TensorDataset(torch.zeros(600, 3), torch.arange(600))
dataset_version, rank, world_size, epochs, seen = "1", 0, 1, 2, []
def train_step(x, y):
    seen.extend(y.tolist())
{}
assert sorted(seen) == sorted([*range(600)] * 2)
""",
    "MultiSyncCollector": """
import functools, multiprocessing
multiprocessing.set_start_method("fork")
from torchrl.collectors import MultiSyncCollector
from torchrl.data import LazyTensorStorage, PrioritizedSampler
from torchrl.envs import GymEnv
make_env, policy = functools.partial(GymEnv, "CartPole-v1"), None
{}
next(iter(collector))
collector.shutdown()
assert len(buffer) == 400 and len(buffer.sample()) == 256
""",
    "DQN": """
import functools, gymnasium, numpy as np, stable_baselines3
DQN = functools.partial(stable_baselines3.DQN, buffer_size=1000)
screen = gymnasium.spaces.Box(0, 255, (4, 36, 36), np.uint8)
env = gymnasium.make("CartPole-v1")
env = gymnasium.wrappers.TransformObservation(env, lambda _: screen.low, screen)
{}
model.learn(120)
assert len(model.replay_buffer.buffer) == 120
""",
}


def each_page(kind, without=None):
    found = {page.name: blocks(page.read_text(), kind) for page in PAGES if page.name != without}
    scripts = {name: "\n".join(codes) for name, codes in found.items() if codes}
    return pytest.mark.parametrize("code", scripts.values(), ids=scripts)


def each_block(kind):
    found = [(page.name, code) for page in PAGES for code in blocks(page.read_text(), kind)]
    names, codes = zip(*found, strict=True)
    return pytest.mark.parametrize("code", codes, ids=names)


@pytest.fixture
def run_script(daemon, tmp_path):
    def run(code, **variables):
        script = tmp_path / "page.py"
        script.write_text(code + '\nif __name__ == "__main__":\n    print("reached the end")\n')
        env = os.environ | {"TENSORD_SOCKET": daemon.socket} | variables
        start = "os.execv(sys.executable, [sys.executable, sys.argv[1]])"
        assert output_of(start, script, cwd=tmp_path, env=env).endswith("reached the end")

    return run


@pytest.fixture
def run_shell(daemon, tmp_path):
    """Beside a daemon with the README's dataset."""
    with tensord.connect(daemon.socket) as store:
        data = {"image": np.zeros((60_000, 28, 28), np.uint8), "label": np.arange(60_000)}
        store.put("train", data, [60_000])

    def run(code):
        tensorctl = f'tensorctl() {{ {shlex.quote(sys.executable)} -m tensord._ctl "$@"; }}\n'
        return subprocess.run(
            ["sh", "-ec", tensorctl + code],
            cwd=tmp_path,
            env=os.environ | {"TENSORD_SOCKET": daemon.socket, "PYTHONUTF8": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )

    return run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_block_is_of_a_known_kind(page):
    kinds = {words for words, _ in fenced(page.read_text())}
    assert kinds <= KINDS.keys()
    assert page.name == "c.md" or not kinds & {"c", "sh install"}  # test_install.py reads no other


@each_page("python", without="cluster.md")  # tests/cluster runs that one, on several nodes
def test_python_runs(code, run_script):
    run_script(code)


@pytest.mark.plain_build
@each_block("diff")
def test_the_new_side_of_a_diff_runs(code, run_script):
    (around,) = [script for word, script in AROUND_DIFFS.items() if word in code]
    new_side = "\n".join(line[1:] for line in code.splitlines() if not line.startswith("-"))
    path = [str(TORCHRL)] * ("torchrl" in code) + sys.path
    run_script(around.format(new_side), PYTHONPATH=os.pathsep.join(path))


@pytest.mark.plain_build
@each_block("sh")
def test_commands_run(code, run_shell):
    done = run_shell(code)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.plain_build
@each_block("console")
def test_commands_print_what_is_shown(code, run_shell):
    assert code.startswith("$ ")
    for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", code, re.M):
        assert re.sub(r"pid \d+", "", run_shell(command).stdout) == re.sub(r"pid \d+", "", shown)


@each_block("ini")
def test_the_daemon_takes_a_units_options(code, folder):
    (options,) = re.findall(r'"TENSORD_OPTIONS=(.*)"', code)
    assert_clean_exit(start_daemon(f"{folder}/s", *options.split()))


@pytest.mark.plain_build
@each_block("sh admin")
def test_commands_for_an_administrator_parse(code):
    subprocess.run(["sh", "-nc", code], check=True)


def test_the_make_targets_that_are_named_exist():
    makefiles = [ROOT / "Makefile", *ROOT.glob("*/*.mk"), *ROOT.glob("tests/*/*.mk")]
    rules = re.findall(r"^([\w -]+):(?!=)", "".join(file.read_text() for file in makefiles), re.M)
    named = re.findall(r"(?:^|`)make ([a-z][\w-]*)(?=`| [A-Z]| +#|$)", all_pages(), re.M)
    assert {"demo", "test"} <= set(named) <= set(" ".join(rules).split())


def all_pages():
    return "".join(page.read_text() for page in PAGES)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no #{anchor}"


def test_the_tests_that_are_named_exist():
    named = re.findall(r"`([\w/]+\.(?:py|c))::(\w+)`", (DOCS / "reliability.md").read_text())
    assert named
    for file, test in named:
        assert f" {test}(" in (ROOT / "tests" / file).read_text()
