"""tensord.distributed, under torchrun."""

import re

import pytest
from driving import HERE, PIPES, ROOT, manual_examples, read_until, succeed
from nodes import cluster, torchrun

from support import output_of

EXCHANGE_FOR_EVER = """
import itertools, sys
import numpy as np, torch.distributed as dist
import tensord, tensord.distributed

dist.init_process_group("gloo")
load = lambda node, nodes: {"x": np.zeros((10_000, 100))}
shards = tensord.distributed.shard(tensord.connect(), "train", load, timeout=10)
try:
    for seed in itertools.count():
        shards.exchange(seed, chunk_bytes=1 << 20)
        print("exchanged", flush=True)
except tensord.Deserted as error:
    print("deserted:", error)
print(len(shards.local), "rows still mapped")
"""

# Gloo's threads are put behind the main one, so that they still hold tensors when it ends.
EXIT_AT_ONCE = """
import os, pathlib, sys
import numpy as np, torch.distributed as dist
import tensord, tensord.distributed

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
sys.setswitchinterval(1)
dist.init_process_group("gloo")
shards = tensord.distributed.shard(tensord.connect(), "train", lambda *_: {"x": np.arange(9)})
tasks = pathlib.Path("/proc/self/task").iterdir()
workers = [int(task.name) for task in tasks if "runloop" in (task / "comm").read_text()]
assert workers
for worker in workers:
    os.setpriority(os.PRIO_PROCESS, worker, 10)
tensord.distributed.broadcast(tensord.connect(), "mean", {"x": 1.0})
if sys.argv[1] == "destroyed":
    dist.destroy_process_group()
"""


def test_cases_on_three_nodes():
    """In an exchange, two nodes send each other equally many rows. Three need not."""
    with cluster(3) as nodes:
        cases = "-m", "pytest", "-x", HERE / "torchrun_cases.py"
        outputs = succeed(torchrun(nodes, [2, 1, 1], *cases, **PIPES))
    assert [len(re.findall(r"\d+ passed", output)) for output in outputs] == [2, 1, 1]


@pytest.mark.parametrize("is_silent", [False, True], ids=["killed", "unplugged"])
def test_a_dead_node_is_an_error(nodes, tmp_path, is_silent):
    script = tmp_path / "job.py"
    script.write_text(EXCHANGE_FOR_EVER)
    survivor, _ = torchrun(nodes, [1, 1], script, **PIPES)
    read_until(survivor, "exchanged")
    if is_silent:
        nodes[1].unplug()
    nodes[1].kill()
    assert "deserted: another rank has died or stopped answering while exchanging the rows of" in (
        read_until(survivor, "10000 rows still mapped")
    )


@pytest.mark.parametrize("group", ["left", "destroyed"])
def test_a_rank_may_exit_straight_after_a_call(nodes, tmp_path, group):
    script = tmp_path / "job.py"
    script.write_text(EXIT_AT_ONCE)
    for output in succeed(torchrun(nodes[:1], [3], script, group, **PIPES)):
        assert "Traceback" not in output


def test_without_torch():
    code = """
        sys.modules["torch"] = None
        try:
            import tensord.distributed
        except ImportError as error:
            print(error)
    """
    assert "pip install 'tensord[torch]'" in output_of(code)


def test_the_manual(nodes, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(manual_examples("tensord.distributed"))
    for output in succeed(torchrun(nodes, [1, 1], script, **PIPES)):
        assert "reached the end" in output


def test_the_example_resumes_after_a_node_has_died(tmp_path):
    def run(checkpoint, nodes):
        example = ROOT / "examples/cluster_torchrun.py"
        return torchrun(nodes, [1, 1], example, tmp_path / checkpoint, **PIPES)

    with cluster() as nodes:
        unbroken = succeed(run("unbroken.pt", nodes))[0]
        broken = run("broken.pt", nodes)
        read_until(broken[0], "epoch 1, step")
        nodes[1].kill()
        broken[0].communicate()
        assert broken[0].returncode
    with cluster() as nodes:
        resumed = succeed(run("broken.pt", nodes))[0]
    assert "epoch 0" not in resumed
    (result,) = re.findall(r"Accuracy (\d+).*", unbroken)
    assert int(result) > 90
    assert re.findall("Accuracy.*", resumed) == re.findall("Accuracy.*", unbroken)
