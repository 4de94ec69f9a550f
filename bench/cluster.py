"""`make bench-cluster`: tensord on two nodes, which are namespaces of this machine.

It prints the three tables of docs/cluster.md. The CPU times in the first are of the driver and its
daemon alone, so they leave out what the peer's actor and the other node do.
"""

import argparse
import itertools
import json
import logging
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import cluster_costs
import cluster_estimate

sys.path.append(str(Path(__file__).parent.parent / "tests/cluster"))
import nodes

TORCHRL = str(Path(sys.prefix, "torchrl"))


def under_ray(words: list[str]) -> dict[str, float]:
    import ray
    import torch
    import torchrl

    import tensord.ray
    from cluster_replay import Contest
    from harness import measure, print_header

    ray.init(log_to_driver=False, logging_level=logging.ERROR)
    tensord.ray.init()
    versions = f"Ray {ray.__version__}, torch {torch.__version__}, TorchRL {torchrl.__version__}"
    print(f"{len(os.sched_getaffinity(0))} CPUs; {versions}\n")
    contest, missed = Contest(), 0
    parts = {"one": contest.on_one_node}
    for kind, transport in itertools.product(("locally", "across"), ("ray", "distributed")):
        parts[f"{kind} {transport}"] = partial(getattr(contest, kind), transport)
    print_header()
    for name, rows in parts.items():
        if all(word in name for word in words):
            missed += sum(measure(row, contest.store.pid) < (row.target or 0) for row in rows())
    print(f"\n{missed} targets missed.\n", flush=True)
    return cluster_costs.under_ray(contest) if has_costs(words) else {}


def has_costs(words: list[str]) -> bool:
    return words in ([], ["costs"])


def on_two_nodes(words: list[str], folder: str) -> None:
    command = __file__, f"--folder={folder}", *words
    path = {"PYTHONPATH": os.pathsep.join([TORCHRL, os.environ.get("PYTHONPATH", "")])}
    with nodes.cluster() as made:
        nodes.start_ray(made, env=path)
        if made[0].start(sys.executable, *command, "--under=ray", env=path).wait():
            sys.exit("the run under Ray failed")
    if not has_costs(words):
        return
    with nodes.cluster() as made:
        if any(job.wait() for job in nodes.torchrun(made, [1, 1], *command, "--under=torchrun")):
            sys.exit("the run under torchrun failed")
    ray, torchrun = (json.loads(Path(folder, name).read_text()) for name in ("ray", "torchrun"))
    cluster_estimate.report(cluster_estimate.Costs(**ray, **torchrun))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--under", choices=["ray", "torchrun"], help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)  # where the nodes leave their figures
    parser.add_argument("words", nargs="*", help="one, locally, across, ray, distributed or costs")
    arguments = parser.parse_args()
    if not arguments.under:
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            return on_two_nodes(arguments.words, folder)
    is_ray = arguments.under == "ray"
    if costs := under_ray(arguments.words) if is_ray else cluster_costs.under_torchrun():
        Path(arguments.folder, arguments.under).write_text(json.dumps(costs))


if __name__ == "__main__":
    main()
