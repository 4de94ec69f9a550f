"""Statistics in Prometheus's text format."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

from tensord._ctl.figures import Figures, latency_bound, processes
from tensord._ctl.text import unambiguous
from tensord._ctl.wording import is_service

Sample = tuple[dict[str, Any], float]

# The key in `store.stats()` or in one of its lists, the metric, and its help.
DAEMON = (
    ("used_bytes", "used_bytes", "Host memory that is named or held."),
    ("limit_bytes", "limit_bytes", "The budget for host memory."),
    ("resident_bytes", "resident_bytes", "Host memory taken from the system, idle included."),
    ("named_bytes", "named_bytes", "Memory that names keep, on any device."),
    ("ticket_bytes", "ticket_bytes", "Memory held for handles that were sent and not received."),
    ("names", "names", "Names in the store."),
    ("rows_gathered", "rows_gathered_total", "Rows gathered or copied on the host."),
    ("rows_added", "rows_added_total", "Rows added to replay buffers."),
    ("rows_sampled", "rows_sampled_total", "Rows sampled from replay buffers."),
    ("items_put", "items_put_total", "Items put into queues."),
    ("items_taken", "items_taken_total", "Items taken from queues."),
)
GPU = (
    ("used_bytes", "gpu_used_bytes", "GPU memory that is named or held."),
    ("limit_bytes", "gpu_limit_bytes", "The budget on a GPU."),
    ("resident_bytes", "gpu_resident_bytes", "GPU memory taken from the driver, idle included."),
)
NAME = (
    ("bytes", "name_bytes", "Memory that a name keeps."),
    ("length", "name_length", "Its rows or items."),
    ("unsaved", "name_unsaved", "1 if it has changed since it was last saved or loaded."),
)
SERVICE = (
    ("capacity", "name_capacity", "The most rows or items that it can have."),
    ("added", "name_added_total", "Rows added to it, or items put."),
    ("taken", "name_taken_total", "Rows sampled from it, or items taken."),
)
PROCESS = (
    ("held_bytes", "process_held_bytes", "Memory that a process holds."),
    ("unnamed_bytes", "process_unnamed_bytes", "The part of that which no name keeps."),
)
OPERATION = (
    ("calls", "requests_total", "Requests served."),
    ("failures", "request_failures_total", "Requests answered with an error."),
)


def _line(metric: str, labels: dict[str, Any], value: float) -> str:
    def escaped(text: Any) -> str:
        return unambiguous(str(text)).replace("\\", "\\\\").replace('"', '\\"')

    pairs = ",".join(f'{key}="{escaped(text)}"' for key, text in labels.items())
    return f"tensord_{metric}{{{pairs}}} {value}" if pairs else f"tensord_{metric} {value}"


def _header(metric: str, kind: str, meaning: str) -> list[str]:
    return [f"# HELP tensord_{metric} {meaning}", f"# TYPE tensord_{metric} {kind}"]


def _family(metric: str, meaning: str, samples: Iterable[Sample]) -> list[str]:
    body = [_line(metric, labels, value + 0) for labels, value in samples]  # True becomes 1
    kind = "counter" if metric.endswith("_total") else "gauge"
    return _header(metric, kind, meaning) + body if body else []


def _histogram(operations: list[Figures]) -> Iterator[str]:
    metric = "request_duration_seconds"
    yield from _header(metric, "histogram", "Time in the daemon, without waits for other clients.")
    for operation in operations:
        labels, latency = {"operation": operation["name"]}, operation["latency"]
        if not any(latency):
            continue
        for bucket, calls in enumerate(accumulate(latency)):
            bound = latency_bound(bucket) / 1e9 if bucket < len(latency) - 1 else "+Inf"
            yield _line(f"{metric}_bucket", labels | {"le": bound}, calls)
        yield _line(f"{metric}_sum", labels, operation["total_ns"] / 1e9)
        yield _line(f"{metric}_count", labels, sum(latency))


def _waits(waiters: list[Figures]) -> list[str]:
    counts = Counter((waiter["name"], waiter["reason"]) for waiter in waiters)
    longest = dict.fromkeys(counts, 0.0)
    for waiter in waiters:
        key = waiter["name"], waiter["reason"]
        longest[key] = max(longest[key], waiter["waited_ns"] / 1e9)

    def samples(values: dict[tuple[str, str], Any]) -> list[Sample]:
        return [({"name": name, "reason": why}, value) for (name, why), value in values.items()]

    return [
        *_family("waiting_calls", "Calls that wait for other clients.", samples(counts)),
        *_family("longest_wait_seconds", "How long the oldest has waited.", samples(longest)),
    ]


def lines(stats: Figures) -> list[str]:
    about_name = {"name": "name", "kind": "kind", "device": "device"}
    text = _family("uptime_seconds", "Time since it started.", [({}, stats["uptime_ns"] / 1e9)])
    text += _family("failed_saves_total", "In the state folder.", [({}, stats["failed_saves"])])
    text += _family("connections", "Open connections.", [({}, len(stats["clients"]))])
    for metrics, items, labels in (
        (DAEMON, [stats], {}),
        (GPU, stats["gpus"], {"uuid": "uuid"}),
        (NAME, stats["contents"], about_name),
        (SERVICE, list(filter(is_service, stats["contents"])), about_name),
        (PROCESS, processes(stats), {"pid": "pid"}),
        (OPERATION, stats["operations"], {"operation": "name"}),
    ):
        for key, metric, meaning in metrics:
            samples = [({to: item[of] for to, of in labels.items()}, item[key]) for item in items]
            text += _family(metric, meaning, samples)
    return [*text, *_histogram(stats["operations"]), *_waits(stats["waiters"])]
