"""Seeds the global generators for a piece of the user's code, and puts them back after it."""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np


def _torch_generators() -> list[Any]:
    torch = sys.modules.get("torch")
    if not torch:
        return []
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *on_gpus]


def seed_all(numbers: Sequence[int]) -> None:
    """Each generator gets its own seed, or Python's and numpy's would give the same numbers."""
    seeds = np.random.SeedSequence(np.array(numbers, np.uint64).view(np.uint32)).generate_state(6)
    random.seed(seeds[:2].tobytes())
    np.random.seed(seeds[2:4])
    for generator in _torch_generators():
        generator.manual_seed(int(seeds[4:].view(np.uint64)[0]))


@contextmanager
def generators_kept() -> Iterator[None]:
    """So that what the program draws does not depend on where the seeded code has run."""
    pythons, numpys = random.getstate(), np.random.get_state(legacy=False)
    torchs = [(generator, generator.get_state()) for generator in _torch_generators()]
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
        for generator, state in torchs:
            generator.set_state(state)
