"""Each command. One that returns nothing has succeeded."""

import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from fnmatch import fnmatchcase
from typing import Any

from tensord._ctl import figures, frame, prometheus, show, terminal, wording
from tensord._ctl.figures import Figures
from tensord._ctl.text import counted, duration, label, printable, quoted, size, table
from tensord._errors import BadKey, BadValue, Disconnected, Timeout
from tensord._store import Store, connect
from tensord._waiting import timeout, within

FAILED, MISUSED, NOT_RUNNING, UNSAVED = 1, 2, 3, 4
USUAL_TIMEOUT = 10
FIRST_FRAME_SECONDS = 0.2


class Failure(Exception):
    def __init__(self, message: str, status: int = FAILED) -> None:
        super().__init__(message)
        self.status = status


def complain(message: str) -> None:
    print(f"tensorctl: {printable(message)}", file=sys.stderr)


def _report(options: Namespace, data: Any, lines: Callable[[], Iterable[str]]) -> None:
    for line in [json.dumps(data, indent=2)] if options.json else lines():
        print(line)


@contextmanager
def _connected(
    options: Namespace, may_start: bool = False, is_quick: bool = True
) -> Iterator[Store]:
    socket = options.socket
    if socket is None and not may_start:  # a socket that is named is never started
        socket = os.environ.get("TENSORD_SOCKET") or Store._own_socket()
    patience = options.timeout or USUAL_TIMEOUT
    try:
        store = connect(socket, memory=getattr(options, "memory", None), timeout=patience)
    except Disconnected as error:
        advice = "" if options.socket else "; for one from launch(), pass --socket"
        raise Failure(f"no daemon is running: {error}{advice}", NOT_RUNNING) from None
    with store, timeout(patience) if is_quick else nullcontext():
        yield store


def _entry(stats: Figures, name: str) -> Figures:
    entries: list[Figures] = [entry for entry in stats["contents"] if entry["name"] == name]
    if not entries:
        raise Failure(f"the store has no {quoted(name)}")
    return entries[0]


def ls(options: Namespace) -> None:
    with _connected(options) as store:
        contents = store.stats()["contents"]
    patterns = options.patterns or ["*"]
    entries = [
        entry
        for entry in contents
        if any(entry["name"] == each or fnmatchcase(entry["name"], each) for each in patterns)
    ]

    def row(entry: Figures) -> list[str]:
        facts = wording.KINDS[entry["kind"]], wording.extent(entry), size(entry["bytes"])
        return [label(entry["name"]), *facts, entry["device"], "no" if entry["unsaved"] else "yes"]

    heading = ["NAME", "KIND", "LENGTH", "MEMORY", "DEVICE", "SAVED"]
    _report(options, entries, lambda: table([heading, *map(row, entries)], "<<>><<"))


def show_name(options: Namespace) -> None:
    with _connected(options) as store:
        stats = store.stats()
        found = show.examine(store, _entry(stats, options.name), stats["waiters"])
    _report(options, found, lambda: show.lines(found))


def _watch(store: Store, interval: float) -> None:
    with suppress(KeyboardInterrupt), terminal.screen() as screen:
        layout = frame.Layout(store.socket)
        now = store.stats()
        shown = figures.activity(now, now)
        due = time.monotonic() + min(interval, FIRST_FRAME_SECONDS)
        while True:
            columns, height = screen.size()
            screen.draw(layout.fit(shown, columns, height), columns, height)
            if not screen.wants_more(due - time.monotonic()):
                return
            if time.monotonic() >= due:
                before, now = now, store.stats()
                shown = figures.activity(before, now)
                due = time.monotonic() + interval


def top(options: Namespace) -> None:
    with _connected(options) as store:
        if terminal.is_usable() and not options.once and not options.json:
            return _watch(store, options.interval)
        before = store.stats()
        time.sleep(options.interval)
        shown = figures.activity(before, store.stats())
    _report(options, shown, lambda: frame.whole(shown, store.socket))


def _stats_lines(stats: Figures, socket: str) -> list[str]:
    state = stats["state_dir"]
    facts = [
        ("pid", str(stats["pid"])),
        ("socket", label(socket)),
        ("uptime", duration(stats["uptime_ns"])),
        ("state folder", label(state) if state else "none"),
        ("memory", wording.usage(stats)),
        *((label(gpu["uuid"]), wording.usage(gpu)) for gpu in stats["gpus"]),
        ("named", f"{size(stats['named_bytes'])} in {counted(stats['names'], 'name')}"),
        ("sent", f"{size(stats['ticket_bytes'])} in {counted(stats['tickets'], 'handle')}"),
        ("connections", f"{len(stats['clients']):,}"),
        *((k.replace("_", " "), f"{stats[k]:,}") for k in ("waiting", "threads", *figures.TRAFFIC)),
    ]
    rows = [["OPERATION", "CALLS", "FAILED", "MEAN", "P50", "P99"]]
    for each in sorted(map(figures.summary, stats["operations"]), key=lambda each: -each["calls"]):
        latency = [duration(each[key]) for key in ("mean_ns", "p50_ns", "p99_ns")]
        rows.append([label(each["name"]), f"{each['calls']:,}", f"{each['failures']:,}", *latency])
    return [*table(facts, "<<"), "", *table(rows, "<>>>>>")]


def stats(options: Namespace) -> None:
    if options.json and options.prometheus:
        raise Failure("choose one of --json and --prometheus", MISUSED)
    with _connected(options) as store:
        found = store.stats()
    if options.prometheus:  # which is UTF-8 in any locale
        sys.stdout.buffer.write("".join(f"{line}\n" for line in prometheus.lines(found)).encode())
    else:
        _report(options, found, lambda: _stats_lines(found, store.socket))


def load(options: Namespace) -> None:
    os.stat(options.path)  # before a daemon is started for it
    chosen = {key: getattr(options, key) for key in ("batch_size", "keys", "device", "timeout")}
    with _connected(options, may_start=True, is_quick=False) as store:
        store.load(options.name, options.path, options.format, **chosen)
        entry = _entry(store.stats(timeout=options.timeout), options.name)
    _report(options, entry, lambda: [f"loaded {label(options.name)}: {wording.one_line(entry)}"])


def save(options: Namespace) -> None:
    with _connected(options, is_quick=False) as store:
        store.save(options.name, options.path, options.format, timeout=options.timeout)
    done = {"name": options.name, "path": os.path.abspath(options.path)}
    _report(options, done, lambda: [f"saved {label(options.name)} to {label(options.path)}"])


def rm(options: Namespace) -> int:
    done: dict[str, list[str]] = {"removed": [], "missing": []}
    with _connected(options) as store:
        for name in options.names:
            try:
                del store[name]
                done["removed"].append(name)
            except BadKey:
                done["missing"].append(name)
    _report(options, done, list)
    if options.force or not done["missing"]:
        return 0
    complain(f"the store has no {', '.join(map(quoted, done['missing']))}")
    return FAILED


def stop(options: Namespace) -> None:
    with _connected(options, is_quick=False) as store:
        try:
            within(options.timeout, store._stop, options.force)
        except BadValue as error:
            raise Failure(
                f"{error}; save it as .tensord, rm it, or pass --force", UNSAVED
            ) from None
        except Timeout:
            raise Failure("the daemon has not gone yet; it may be saving, and still stop") from None
    _report(options, {"pid": store.pid}, lambda: [f"stopped the daemon with pid {store.pid}"])


COMMANDS: dict[str, Callable[[Namespace], int | None]] = {
    "ls": ls,
    "show": show_name,
    "top": top,
    "stats": stats,
    "load": load,
    "save": save,
    "rm": rm,
    "stop": stop,
}
