"""How names, waits and memory read, in every command that shows them."""

from tensord._ctl.figures import Figures
from tensord._ctl.text import counted, duration, label, size

KINDS = {
    "tensordict": "TensorDict",
    "lazy_stack": "lazy stack",
    "queue": "queue",
    "replay_buffer": "replay buffer",
}
REASONS = {
    "item": "an item: {} is empty",
    "room": "room: {} is full",
    "name": "the name {} to appear",
    "version": "a newer version of {}",
    "creator": "another process to create {}",
    "min_size": "rows: {} is below min_size",
    "rows": "rows: {} has too few to sample",
    "inserts": "writers: {} is rate-limited",
    "samples": "samplers: {} is rate-limited",
    "sizing": "the memory of {} to be allocated",
    "save": "a save of {} to end",
    "turn": "an earlier request on {}",
}


def is_service(entry: Figures) -> bool:
    return entry["kind"] in ("queue", "replay_buffer")


def extent(entry: Figures) -> str:
    if is_service(entry):
        return f"{entry['length']:,}/{entry['capacity']:,}"
    return str(list(entry["batch_size"]))


def one_line(entry: Figures) -> str:
    unit = "item" if entry["kind"] == "queue" else "row"
    if is_service(entry):
        how_many = f"{entry['length']:,} of {counted(entry['capacity'], unit)}"
    else:
        how_many = f"batch size {extent(entry)}"
    return f"{KINDS[entry['kind']]}, {how_many}, {size(entry['bytes'])} on {entry['device']}"


def wish(waiter: Figures) -> str:
    name = label(waiter["name"]) if waiter["name"] else "(unnamed)"
    return REASONS.get(waiter["reason"], label(waiter["reason"]) + " of {}").format(name)


def longest_first(waiters: list[Figures]) -> list[Figures]:
    return sorted(waiters, key=lambda waiter: -waiter["waited_ns"])


def wait_row(waiter: Figures) -> list[str]:
    waited = duration(waiter["waited_ns"])
    return [str(waiter["pid"]), label(waiter["operation"]), waited, wish(waiter)]


def usage(pool: Figures) -> str:
    used, limit = size(pool["used_bytes"]), size(pool["limit_bytes"])
    return f"{used} of {limit}, {size(pool['resident_bytes'])} resident"
