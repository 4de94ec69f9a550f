"""What is worked out from `store.stats()`: rates, percentiles, and holders by process."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Figures = dict[str, Any]

TRAFFIC = ("rows_gathered", "rows_added", "rows_sampled", "items_put", "items_taken")


def latency_bound(bucket: int) -> int:
    """TENSORD_LATENCY_BOUND, in nanoseconds."""
    return 256 << bucket


def percentile(latency: Sequence[int], share: float) -> float | None:
    """Takes the calls in a bucket to be spread evenly over it."""
    left = share * sum(latency)
    for bucket, calls in enumerate(latency):
        if calls and left <= calls:
            low = latency_bound(bucket - 1) if bucket else 0
            return low + (latency_bound(bucket) - low) * left / calls
        left -= calls
    return None


def summary(operation: Figures, before: Figures | None = None) -> Figures:
    """Of the calls since `before`, or of all."""
    before = before or {"latency": [0] * len(operation["latency"])}
    since = {key: operation[key] - before.get(key, 0) for key in ("calls", "failures", "total_ns")}
    latency = [a - b for a, b in zip(operation["latency"], before["latency"], strict=True)]
    return {
        "name": operation["name"],
        **since,
        "mean_ns": since["total_ns"] / sum(latency) if any(latency) else None,
        "p50_ns": percentile(latency, 0.5),
        "p99_ns": percentile(latency, 0.99),
    }


def command_of(pid: int) -> str | None:
    """None if the process has gone, or is hidden from this one."""
    try:
        words = Path(f"/proc/{pid}/cmdline").read_bytes()[:4096].rstrip(b"\0").split(b"\0")
    except OSError:
        return None
    return os.fsdecode(b" ".join([os.path.basename(words[0]), *words[1:]])) or None


def processes(stats: Figures) -> list[Figures]:
    """Each process but this one, with its connections added up. The most unnamed memory first."""
    found: dict[int, Figures] = {}
    for client in stats["clients"]:
        pid = client["pid"]
        process = found.setdefault(pid, {"pid": pid, "connections": 0})
        process["connections"] += 1
        for key in ("held_bytes", "unnamed_bytes", "holds"):
            process[key] = process.get(key, 0) + client[key]
    found.pop(os.getpid(), None)
    return sorted(found.values(), key=lambda p: (-p["unnamed_bytes"], -p["held_bytes"], p["pid"]))


def activity(before: Figures, now: Figures) -> Figures:
    """`now`, with rates and latency for the time since `before`."""
    seconds = max(now["uptime_ns"] - before["uptime_ns"], 1) / 1e9

    def rates(new: Figures, old: Figures, keys: Sequence[str]) -> Figures:
        # A count goes down when its name has been given to something new.
        return {f"{k}_per_second": max(new[k] - old.get(k, new[k]), 0) / seconds for k in keys}

    names = {entry["name"]: entry for entry in before["contents"]}
    earlier = {operation["name"]: operation for operation in before["operations"]}
    operations = [summary(each, earlier.get(each["name"])) for each in now["operations"]]
    frame = now | rates(now, before, TRAFFIC)
    del frame["clients"]
    return frame | {
        "interval_seconds": seconds,
        "contents": [
            entry | rates(entry, names.get(entry["name"], {}), ("added", "taken"))
            for entry in now["contents"]
        ],
        "processes": [each | {"command": command_of(each["pid"])} for each in processes(now)],
        "operations": [
            each | {"calls_per_second": each["calls"] / seconds}
            for each in operations
            if each["calls"] and each["name"] not in ("stats", "list")  # those are the watcher's
        ],
    }
