"""The sweep's inputs: one axis at a time, around a few base points."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

MIB = 1 << 20
SOURCE_BYTES, MAX_ROWS = 128 * MIB, 1 << 21  # beyond the cache, unless the rows are tiny
OTHER_SIDE = 50  # the batch dimension that is not indexed, where there are two

READS = ("gather", "stack", "cat", "clone", "put")
STREAMS = ("epoch", "sample", "add", "extend")
WRITES = ("assign rows", "assign slice", "assign outside", "fill")
VIEWS = ("slice", "split")


@dataclass(frozen=True)
class Case:
    operations: tuple[str, ...]
    width: int = 68  # bytes in one row of one leaf
    leaves: int = 4
    batch: int = 256
    density: float = 0.1  # of a mask
    layout: str = "plain"  # or "strided", "permuted" or "inner"
    cpus: int = 2
    clients: int = 1
    pause: float = 0  # seconds of computing before each call

    @property
    def has_two_dims(self) -> bool:
        return self.layout in ("permuted", "inner")

    @property
    def rows(self) -> int:
        """Along the dimension that is indexed."""
        row = self.width * self.leaves * (OTHER_SIDE if self.has_two_dims else 1)
        return max(2 * self.batch, min(MAX_ROWS, SOURCE_BYTES // row))

    def name(self, operation: str) -> str:
        words = [operation, f"width={self.width}", f"leaves={self.leaves}"]
        if operation == "mask":
            words.append(f"density={self.density:g}")
        elif operation not in ("add", "split"):
            words.append(f"batch={self.batch}")
        usual = Case(())
        for field in ("layout", "cpus", "clients", "pause"):
            if getattr(self, field) != getattr(usual, field):
                words.append(f"{field}={getattr(self, field)}")
        return " ".join(words)


def cases() -> Iterator[Case]:
    small = Case(READS + STREAMS + WRITES)
    large = replace(small, width=150_001, leaves=2, batch=128)
    yield replace(small, operations=VIEWS + small.operations)
    yield large
    for width in (1, 3, 8, 37, 301, 1_001, 4_096, 16_388, MIB, 4 * MIB):
        yield replace(small, width=width, leaves=2, batch=min(256, 16 * MIB // width))
    for leaves in (1, 30, 1_000):
        yield replace(small, operations=VIEWS + small.operations, leaves=leaves)
    batched = tuple(operation for operation in small.operations if operation != "add")
    for batch in (1, 16, 3_000, 20_000, 100_000):
        yield replace(small, operations=batched, batch=batch)
    yield replace(small, operations=batched, width=4, leaves=2, batch=100_000)
    for width, leaves in ((1, 1), (68, 4), (4_100, 1)):
        for density in (0.001, 0.03, 0.5, 0.99):
            yield Case(("mask",), width, leaves, density=density)
    for layout in ("strided", "permuted", "inner"):
        operations = ("contiguous", *READS, *WRITES)
        if layout == "inner":
            operations = ("gather along", *operations)
        for width, batch in ((1, 20_000), (4, 20_000), (68, 256), (4_100, 64)):
            yield Case(("mask", *operations), width, 2, batch, layout=layout)
        yield Case(operations, 4, 2, layout=layout)
    for batch in (256, 20_000):
        yield Case(("assign converting", "masked fill"), batch=batch)
    for base in (small, large):
        yield replace(base, operations=("mask", *base.operations), cpus=1)
    paused = ("gather", "stack", "put", "epoch", "sample", "assign rows")
    for base in (replace(small, batch=1), small, replace(small, width=4_096), large):
        yield replace(base, operations=paused, pause=1e-3)
    for clients in (2, 4, 16):
        for base in (small, replace(large, batch=16)):
            yield replace(base, operations=("gather", "sample"), clients=clients)
