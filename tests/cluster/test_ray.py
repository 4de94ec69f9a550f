"""tensord.ray, on a Ray cluster."""

import re
import sys

import pytest
from driving import HERE, PIPES, ROOT, manual_examples, read_until, succeed
from nodes import cluster, start_ray

from support import output_of, wait_until


@pytest.fixture(scope="module")
def ray_nodes():
    with cluster() as nodes:
        start_ray(nodes)
        yield nodes


def drive(nodes, *arguments):
    """However a driver ends, its daemons and their folders go with it."""
    (output,) = succeed([nodes[0].start(sys.executable, *arguments, **PIPES)])
    look = "sh", "-c", "ls /dev/shm; cat /proc/[0-9]*/comm 2>/dev/null; true"
    for node in nodes:
        wait_until(
            lambda node=node: not re.search("^(tensord|_daemon)", node.run(*look), re.M),
            lambda node=node: node.run(*look),
        )
    return output


def test_cases(ray_nodes):
    assert " passed" in drive(ray_nodes, "-m", "pytest", HERE / "ray_cases.py")


def test_the_manual(ray_nodes, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(manual_examples("tensord.ray"))
    assert "reached the end" in drive(ray_nodes, script)


def test_the_example(ray_nodes):
    output = drive(ray_nodes, ROOT / "examples/cluster_ray.py")
    assert len(re.findall(r"shard on node \w+ has [1-9]\d* rows", output)) == 2
    assert "The greedy path takes 14 steps" in output


def test_a_node_joins_late_and_sampling_goes_on_when_it_is_lost(nodes):
    start_ray(nodes[:1])
    driver = nodes[0].start(sys.executable, HERE / "losing_a_node.py", **PIPES)
    read_until(driver, "please join")
    start_ray(nodes[1:])
    for action in ("unplug", "plug in", "kill"):
        read_until(driver, f"please {action}")
        getattr(nodes[1], action.replace(" ", "_"))()
    read_until(driver, "reached the end")


def test_without_ray():
    code = """
        assert not {"ray", "torch", "jax", "tensordict"} & set(sys.modules)
        sys.modules["ray"] = None
        try:
            import tensord.ray
        except ImportError as error:
            print(error)
    """
    assert "pip install 'tensord[ray]'" in output_of(code)
