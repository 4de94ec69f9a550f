"""One trainer of the demo. All workers update the same weights in place, without locks."""

import argparse
import sys
import time
from collections.abc import Iterator

import numpy as np

import tensord
from fashion_mnist import CLASSES, SIDE

HIDDEN = 128
ROWS = 256
LEARNING_RATE = 0.25

Weights = dict[str, np.ndarray]


def initial_weights() -> Weights:
    random = np.random.default_rng(0)
    return {
        "w1": random.standard_normal((SIDE * SIDE, HIDDEN), np.float32) / SIDE,
        "b1": np.zeros(HIDDEN, np.float32),
        "w2": random.standard_normal((HIDDEN, CLASSES), np.float32) / HIDDEN**0.5,
        "b2": np.zeros(CLASSES, np.float32),
    }


def features(images: np.ndarray) -> np.ndarray:
    return images.reshape(*images.shape[:-2], -1).astype(np.float32) / 255 - 0.3


def forward(weights: Weights, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    hidden = np.maximum(x @ weights["w1"] + weights["b1"], 0)
    return hidden, hidden @ weights["w2"] + weights["b2"]


def accuracy(weights: Weights, data: tensord.TensorDict) -> float:
    _, logits = forward(weights, features(data["image"]))
    return float(np.mean(logits.argmax(1) == data["label"]))


def endless(loader: tensord.Loader) -> Iterator[tensord.TensorDict]:
    while True:
        yield from loader  # each pass is the next epoch


def pair_up(batch: tensord.TensorDict) -> tensord.TensorDict | None:
    """The batch's training rows, with batch size [2, n], unless there are too few."""
    rows = batch[~batch["held_out"]]  # mask
    if len(rows) < 2:
        return None
    halves = rows.split(len(rows) // 2)  # split, into views
    return tensord.stack(halves[:2])  # stack


def learn(weights: Weights, pairs: tensord.TensorDict, mix: float, rate: float) -> None:
    """One step of gradient descent with mixup: each example is a blend of a pair."""
    images = features(pairs["image"])
    labels = np.eye(CLASSES, dtype=np.float32)[pairs["label"]]
    x = mix * images[0] + (1 - mix) * images[1]
    y = mix * labels[0] + (1 - mix) * labels[1]

    hidden, logits = forward(weights, x)
    odds = np.exp(logits - logits.max(1, keepdims=True))
    d_logits = (odds / odds.sum(1, keepdims=True) - y) * (rate / len(x))
    d_hidden = (d_logits @ weights["w2"].T) * (hidden > 0)
    weights["w2"] -= hidden.T @ d_logits
    weights["b2"] -= d_logits.sum(0)
    weights["w1"] -= x.T @ d_hidden
    weights["b1"] -= d_hidden.sum(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("socket")
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--world-size", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    arguments = parser.parse_args()
    random = np.random.default_rng(arguments.rank)

    with tensord.connect(arguments.socket) as store:
        # Between them, the workers get every row once an epoch.
        loader = store.loader(
            "train", ROWS, shuffle=True, rank=arguments.rank, world_size=arguments.world_size
        )
        weights = store["weights"].to_dict()  # numpy arrays on the shared memory
        start = time.perf_counter()
        for step, batch in zip(range(arguments.steps), endless(loader), strict=False):
            rate = LEARNING_RATE * (1 - step / arguments.steps)
            if (pairs := pair_up(batch)) is not None:
                learn(weights, pairs, random.beta(0.1, 0.1), rate)
        print(time.perf_counter() - start, flush=True)
        sys.stdin.read()  # the demo measures memory while every process is alive


if __name__ == "__main__":
    try:
        main()
    except tensord.Error as error:
        sys.exit(f"worker: {error}")
