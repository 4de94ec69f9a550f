"""Trains on a dataset that spans two nodes. Run this on each, with its own --node-rank:

    torchrun --nnodes 2 --node-rank 0 --nproc-per-node 2 --master-addr FIRST_NODE \\
        examples/cluster_torchrun.py SHARED_FOLDER/run.pt

The shards are uneven, and each has only its own classes, as sorted files would. An exchange before
each epoch mixes them. Kill a node and run both again: they end with the weights of an unbroken run.
"""

import argparse
import hashlib
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import tensord
import tensord.distributed
from ddp import save

FEATURES, CLASSES = 32, 10
BATCH_SIZE = 64
SAVE_EVERY = 50  # steps


def draw(labels: torch.Tensor, seed: int) -> dict[str, torch.Tensor]:
    """Points scattered around a centre for each class."""
    centres = torch.randn(CLASSES, FEATURES, generator=torch.Generator().manual_seed(0))
    noise = torch.randn(len(labels), FEATURES, generator=torch.Generator().manual_seed(seed))
    return {"x": centres[labels] + noise, "label": labels}


def load(node: int, nodes: int) -> dict[str, torch.Tensor]:
    """One rank of each node runs this. Yours would read that node's files."""
    labels = torch.arange(CLASSES).repeat_interleave(2_000)
    ends = [len(labels) * at * (at + nodes) // (2 * nodes**2) for at in range(nodes + 1)]
    return draw(labels[ends[node] : ends[node + 1]], seed=2 + node)


def train(store: tensord.Store, checkpoint: Path, epochs: int) -> None:
    shards = tensord.distributed.shard(store, "points", load)
    loader = shards.loader(BATCH_SIZE, shuffle=True)
    is_first = dist.get_rank() == 0
    held_out = draw(torch.arange(1_000) % CLASSES, seed=1) if is_first else None
    test = tensord.distributed.broadcast(store, "test", held_out)

    torch.manual_seed(0)
    model = nn.Linear(FEATURES, CLASSES)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    replica = nn.parallel.DistributedDataParallel(model)

    for epoch in range(loader.epoch, epochs):
        shards.exchange(epoch)
        for step, batch in enumerate(loader, loader.state_dict()["step"] + 1):
            # A sum, since a smaller shard's batches are smaller, and each row should count alike.
            total = nn.functional.cross_entropy(
                replica(batch["x"]), batch["label"], reduction="sum"
            )
            optimizer.zero_grad()
            (total / BATCH_SIZE).backward()
            optimizer.step()
            if is_first and step % SAVE_EVERY == 0:  # its state restores every rank
                save(parts, checkpoint)
                print(
                    f"epoch {epoch}, step {step}: loss {total.item() / len(batch):.3f}", flush=True
                )

    accuracy = (model(test["x"]).argmax(1) == test["label"]).float().mean()
    weights = hashlib.sha256(model.weight.detach().numpy()).hexdigest()[:12]
    print(f"Accuracy {accuracy:.1%} with weights {weights}, from shards of {shards.lengths} rows")
    dist.barrier()
    for name in ("test", "points"):  # or the daemon stays, and keeps them
        with suppress(KeyError):  # another rank of this node was first
            del store[name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="that all nodes see; resumed if it exists")
    parser.add_argument("--epochs", type=int, default=4)
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    with tensord.connect(arrays="torch") as store:
        train(store, arguments.checkpoint, arguments.epochs)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
