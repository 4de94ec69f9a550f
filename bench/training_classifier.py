"""A small classifier learns Fashion-MNIST, fed by tensord or by DataLoader."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import fashion_mnist
import tensord
from loading import BATCH, FORK, WORKERS, Batches, Items, Shuffled, data_loader, tensors_of

FOLDER = Path("/usr/share/datasets/fashion-mnist")
EPOCHS = 2
NAME = f"classifier, {EPOCHS} epochs of Fashion-MNIST"
SCORE, LEAST_SCORE = "{:.1%} right", 0.8


def features(images: torch.Tensor) -> torch.Tensor:
    return images.flatten(1).float().div_(255).sub_(0.3)


def train(make_loader: Callable, seed: int, waiting: AbstractContextManager) -> nn.Module:
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    with waiting:
        loader = make_loader(seed)

    def batches() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for _ in range(EPOCHS):
            for batch in loader:
                yield batch["image"], batch["label"]

    stream = batches()
    while True:
        with waiting:
            pair = next(stream, None)
        if pair is None:
            return model
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(features(pair[0])), pair[1]).backward()
        optimizer.step()


@torch.no_grad()
def score(model: nn.Module) -> float:
    test = tensors_of(read("t10k"))
    return float((model(features(test["image"])).argmax(1) == test["label"]).float().mean())


def read(part: str) -> dict:
    return {key: array.copy() for key, array in fashion_mnist.load(FOLDER, part).items()}


def sides(store: tensord.Store) -> dict[str, Callable]:
    tensors = tensors_of(read("train"))
    rows = len(tensors["label"])
    sampler = Shuffled(rows, BATCH)
    workers = {"num_workers": WORKERS, "persistent_workers": True, "multiprocessing_context": FORK}
    loaders = {
        "tensord": lambda seed: store.loader(
            store.put("train", tensors, [rows]), BATCH, shuffle=True, seed=seed
        ),
        "DataLoader, by batch, no workers": lambda _: DataLoader(
            Batches(tensors), None, sampler=sampler
        ),
        "DataLoader, by batch, two workers": lambda _: data_loader(Batches(tensors), sampler),
        "DataLoader, by row, two workers": lambda _: DataLoader(
            Items(tensors), BATCH, shuffle=True, **workers
        ),
    }
    return {name: partial(train, loader) for name, loader in loaders.items()}
