"""`make gpu-bundle`: packs what an offline machine needs to test and time the CUDA code."""

import sys
import tarfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
SOURCES = (
    "tests/gpu tests/support.py tests/replay_model.py tests/test_protocol.py "
    "bench/gpu.py bench/harness.py examples/gpu_batches.py"
)
ALREADY_THERE = ("torch", "numpy")


def with_needs(package: str) -> set[str]:
    """For the benchmark's peer, which is all pure Python."""
    needs = map(Requirement, metadata.requires(package) or ())
    names = {need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})}
    return {package}.union(*map(with_needs, names.difference(ALREADY_THERE)))


def members(standin: Path) -> Iterator[tuple[Path, str]]:
    yield ROOT / "tests/cuda/bundle.mk", "Makefile"
    yield ROOT / "client/python/tensord", "python/tensord"
    yield standin, f"standin/{standin.name}"
    for name in SOURCES.split():
        yield ROOT / name, name
    for peer in sorted(with_needs("tensordict")):
        for file in metadata.files(peer) or ():
            if file.parts[0] != ".." and file.suffix != ".pyc":
                yield Path(file.locate()), f"python/{file}"


def without_caches(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if member.name.endswith(("__pycache__", ".pytest_cache")) else member


def main() -> None:
    standin, bundle = map(Path, sys.argv[1:])
    bundle.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(bundle, "w:gz", dereference=True) as archive:
        for path, name in members(standin):
            archive.add(path, f"tensord-gpu/{name}", filter=without_caches)
    print(f"{bundle}: {bundle.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
