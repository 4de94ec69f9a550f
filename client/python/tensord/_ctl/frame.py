"""Lays out one frame of `top`."""

from collections import deque
from typing import NamedTuple

from tensord._ctl import wording
from tensord._ctl.figures import TRAFFIC, Figures
from tensord._ctl.text import (
    Row,
    clipped,
    counted,
    duration,
    encodable,
    glyphs,
    label,
    printable,
    rate,
    size,
    table,
    width,
)

BAR = 20
LONGEST_COMMAND = 160
# A name is cut to the first of these before a column is dropped, and to the second after.
READABLE, SHORTEST = 24, 8
FRAMES_REMEMBERED = 20


class Line(NamedTuple):
    text: str
    style: str = ""  # "title", "heading", "faint" or "warning"


class Section(NamedTuple):
    heading: Row
    sides: str  # as `table` takes them
    rows: list[Row]
    when_empty: str
    spare: tuple[int, ...] = ()  # columns that a narrow terminal loses, in this order


def _gauge(title: str, pool: Figures) -> Line:
    share = min(pool["used_bytes"] / max(pool["limit_bytes"], 1), 1)
    filled = round(BAR * share)
    bar = glyphs("█", "#") * filled + glyphs("░", ".") * (BAR - filled)
    text = f"{title:<8}{bar} {share:4.0%}  {wording.usage(pool)}"
    return Line(text, "warning" if share >= 0.9 else "")


def _header(frame: Figures, socket: str) -> list[Line]:
    facts = [
        f"tensord {frame['pid']}",
        f"up {duration(frame['uptime_ns'])}",
        counted(frame["names"], "name"),
        counted(len(frame["processes"]), "process", "processes"),
        label(socket),
    ]
    lines = [Line(glyphs(" · ", " | ").join(facts), "title"), _gauge("Memory", frame)]
    lines += [_gauge(label(gpu["uuid"])[:7], gpu) for gpu in frame["gpus"]]
    if frame["ticket_bytes"]:
        lines.append(Line(f"Sent    {size(frame['ticket_bytes'])} in handles not yet received"))
    moved: dict[str, list[str]] = {"rows": [], "items": []}
    for key in TRAFFIC:
        unit, verb = key.split("_")
        if frame[f"{key}_per_second"]:
            moved[unit].append(f"{rate(frame[f'{key}_per_second'])} {verb}")
    rates = "   ".join(f"{unit}/s: {', '.join(each)}" for unit, each in moved.items() if each)
    return [*lines, Line(f"Moving  {rates or 'nothing'}")]


def _names(frame: Figures) -> Section:
    heading = "NAME", "KIND", "LENGTH", "MEMORY", "DEVICE", "IN/s", "OUT/s", "SAVED"
    rows: list[Row] = [
        (
            label(entry["name"]),
            wording.KINDS[entry["kind"]].removesuffix(" buffer"),
            wording.extent(entry),
            size(entry["bytes"]),
            entry["device"],
            rate(entry["added_per_second"]),
            rate(entry["taken_per_second"]),
            "no" if entry["unsaved"] else "yes",
        )
        for entry in sorted(frame["contents"], key=lambda entry: -entry["bytes"])
    ]
    return Section(heading, "*<>><>><", rows, "no names", (4, 7, 1, 2))


def _command(process: Figures) -> str:
    return clipped(encodable(printable(process["command"] or "?")), LONGEST_COMMAND)


def _processes(frame: Figures) -> Section:
    rows: list[Row] = [
        (str(each["pid"]), size(each["held_bytes"]), size(each["unnamed_bytes"]), _command(each))
        for each in frame["processes"]
    ]
    return Section(("PID", "HOLDS", "UNNAMED", "COMMAND"), ">>>*", rows, "no other process")


def _waits(frame: Figures) -> Section:
    """Those who wait for the same thing share a row, so that 64 writers do not fill the screen."""
    groups: dict[tuple[str, ...], list[Figures]] = {}
    for waiter in wording.longest_first(frame["waiters"]):
        groups.setdefault((waiter["operation"], wording.wish(waiter)), []).append(waiter)
    rows: list[Row] = []
    for group in groups.values():
        _, *rest = wording.wait_row(group[0])
        pids = list(dict.fromkeys(str(waiter["pid"]) for waiter in group))
        rows.append((str(len(group)), *rest, " ".join(pids)))
    heading = "WAITING", "IN", "LONGEST", "FOR", "PIDS"
    return Section(heading, "><>**", rows, "nobody waits", (1,))


def _operations(frame: Figures) -> Section:
    seconds = frame["interval_seconds"]
    rows: list[Row] = [
        (
            label(each["name"]),
            rate(each["calls_per_second"]),
            *(duration(each[key]) for key in ("mean_ns", "p50_ns", "p99_ns")),
            f"{each['total_ns'] / 1e9 / seconds:.1%}",
            rate(each["failures"] / seconds),
        )
        for each in sorted(frame["operations"], key=lambda each: -each["calls"])
        if each["mean_ns"] is not None
    ]
    heading = "OPERATION", "CALLS/s", "MEAN", "P50", "P99", "BUSY", "FAILED/s"
    return Section(heading, "<>>>>>>", rows, "no requests", (2, 5, 6))


def _sections(frame: Figures) -> list[Section]:
    return [_names(frame), _processes(frame), _waits(frame), _operations(frame)]


def _shares(wants: list[int], room: int) -> list[int]:
    """The lines that each section gets under its heading: one more in turn, while there is room."""
    shares = [0] * len(wants)
    while room > 0 and shares != wants:
        for at in [at for at, want in enumerate(wants) if shares[at] < want][:room]:
            shares[at] += 1
            room -= 1
    return shares


def _narrowed(section: Section, rows: list[Row], columns: int | None) -> list[str]:
    kept = list(range(len(section.heading)))

    def lines(least: int) -> list[str]:
        cells = [[row[at] for at in kept] for row in (section.heading, *rows)]
        return table(cells, "".join(section.sides[at] for at in kept), columns, least)

    for spare in section.spare:
        if columns is None or max(map(width, lines(READABLE))) <= columns:
            break
        kept.remove(spare)
    return lines(SHORTEST)


def _laid_out(section: Section, columns: int | None, share: int) -> list[Line]:
    """A heading and `share` more lines."""
    rows = section.rows
    if share < len(rows):
        rows = rows[: share - 1 if share > 1 else share]
    heading, *body = _narrowed(section, rows, columns)
    lines = [Line(heading, "heading"), *map(Line, body)]
    if not section.rows:
        lines.append(Line(section.when_empty, "faint"))
    elif len(rows) < len(section.rows):
        lines.append(Line(f"and {len(section.rows) - len(rows):,} more", "faint"))
    return (lines + [Line("")] * share)[: share + 1]


def whole(frame: Figures, socket: str) -> list[str]:
    lines = _header(frame, socket)
    for section in _sections(frame):
        lines += [Line(""), *_laid_out(section, None, len(section.rows) or 1)]
    return [line.text for line in lines]


class Layout:
    """Fits frames to a terminal. A section keeps its room for a while, so that none jumps about."""

    def __init__(self, socket: str) -> None:
        self._socket = socket
        self._recent: deque[list[int]] = deque(maxlen=FRAMES_REMEMBERED)

    def fit(self, frame: Figures, columns: int, height: int) -> list[Line]:
        lines = _header(frame, self._socket)
        sections = _sections(frame)
        self._recent.append([len(section.rows) or 1 for section in sections])
        wants = [max(each) for each in zip(*self._recent, strict=True)]
        room = height - len(lines) - len(sections)
        gap = [Line("")] * (sum(wants) + len(sections) <= room)
        for section, share in zip(sections, _shares(wants, room), strict=True):
            lines += gap + _laid_out(section, columns, share)
        return [Line(clipped(line.text, columns), line.style) for line in lines[:height]]
