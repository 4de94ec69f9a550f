"""Trains with DistributedDataParallel from one shared copy of Fashion-MNIST.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/ddp.py run.pt

Kill it at any point and run it again: it ends with the very weights of an unbroken run.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist

# The optimizer would import this once the process group exists, and so keep the group for good.
# A thread of gloo's that is still at work when Python exits aborts the process.
import torch.distributed.nn
from torch import nn

import fashion_mnist
import tensord

BATCH_SIZE = 64
SAVE_EVERY = 25  # steps


def augment(batch: tensord.TensorDict) -> dict[str, torch.Tensor]:
    """The loader seeds torch for each batch, so a resumed run flips the same images."""
    images = batch["image"] / 255
    flips = torch.rand(len(batch), 1, 1) < 0.5
    return {"image": torch.where(flips, images.flip(-1), images), "label": batch["label"]}


def save(parts: dict, path: Path) -> None:
    """Whenever the process dies, `path` is a whole checkpoint."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        torch.save({name: part.state_dict() for name, part in parts.items()}, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def train(store: tensord.Store, folder: Path, checkpoint: Path, epochs: int) -> None:
    def load() -> tensord.TensorDict:  # one rank runs this, and the others wait
        arrays = fashion_mnist.load(folder, "train")
        return store.tensordict(arrays, batch_size=[len(arrays["label"])])

    rank, world_size = dist.get_rank(), dist.get_world_size()
    data = store.get_or_create("fashion-mnist", load, tag=str(folder.resolve()))
    loader = store.loader(
        data, BATCH_SIZE, shuffle=True, rank=rank, world_size=world_size, transform=augment
    )

    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    replica = nn.parallel.DistributedDataParallel(model)

    for epoch in range(loader.epoch, epochs):
        for step, batch in enumerate(loader, loader.state_dict()["step"] + 1):
            loss = nn.functional.cross_entropy(replica(batch["image"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if rank == 0 and step % SAVE_EVERY == 0:  # its state restores every rank
                save(parts, checkpoint)
                print(f"epoch {epoch}, step {step}: loss {loss.item():.3f}", flush=True)

    if rank == 0:
        save(parts, checkpoint)
        test = {key: torch.tensor(a) for key, a in fashion_mnist.load(folder, "t10k").items()}
        correct = model(test["image"] / 255).argmax(1) == test["label"]
        print(f"Test accuracy: {correct.float().mean():.1%}")
        del store["fashion-mnist"]  # or the daemon stays, and keeps it for the next run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="resumed from, if it exists")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo")
    with tensord.connect(arrays="torch") as store:
        train(store, arguments.data, arguments.checkpoint, arguments.epochs)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
