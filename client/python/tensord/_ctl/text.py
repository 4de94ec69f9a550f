"""Text that is safe to print whatever a client has named, and that lines up in columns."""

import sys
import unicodedata
from collections.abc import Iterable, Sequence

Row = Sequence[str]


def printable(text: str) -> str:
    """Spells out control characters, bidi overrides, and what else has no glyph."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def unambiguous(text: str) -> str:
    """Like `printable`, but no two texts give the same."""
    return printable(text.replace("\\", "\\\\"))


def quoted(name: str) -> str:
    return '"' + unambiguous(name).replace('"', '\\"') + '"'


def label(name: str) -> str:
    """In quotes only if it could be misread without."""
    is_plain = name and " " not in name and quoted(name)[1:-1] == name
    return encodable(name if is_plain else quoted(name))


def encodable(text: str) -> str:
    """As standard output will have it, so that its width is right in any locale."""
    encoding = sys.stdout.encoding if sys.stdout else "ascii"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def glyphs(fancy: str, plain: str) -> str:
    return fancy if encodable(fancy) == fancy else plain


def _columns(char: str) -> int:
    if unicodedata.category(char) in ("Mn", "Me"):
        return 0
    return 2 if unicodedata.east_asian_width(char) in "WF" else 1


def width(text: str) -> int:
    return len(text) if text.isascii() else sum(map(_columns, text))


def clipped(text: str, most: int) -> str:
    if width(text) <= most:
        return text
    used = 0
    for at, char in enumerate(text):
        used += _columns(char)
        if used >= most:
            return text[:at] + glyphs("…", "~")[:most]
    return text


def table(rows: Iterable[Row], sides: str, most: int | None = None, least: int = 0) -> list[str]:
    """`sides` has < or > for each column, or * for one that shrinks to `least` to fit `most`."""
    rows = list(rows)
    widths = [max(map(width, column)) for column in zip(*rows, strict=True)]
    elastic = [at for at, side in enumerate(sides) if side == "*"]
    while most is not None and elastic and rows and sum(widths) + 2 * (len(sides) - 1) > most:
        widest = max(elastic, key=widths.__getitem__)
        if widths[widest] <= least:
            break
        widths[widest] -= 1

    def cell(text: str, side: str, room: int) -> str:
        text = clipped(text, room)
        padding = " " * (room - width(text))
        return padding + text if side == ">" else text + padding

    return ["  ".join(map(cell, row, sides, widths)).rstrip() for row in rows]


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1023.95 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.{0 if unit == 'B' else 1}f} {unit}"


def _three_digits(value: float) -> str:
    return f"{value:.{2 if value < 9.995 else 1 if value < 99.95 else 0}f}"


def rate(per_second: float | None) -> str:
    if not per_second:
        return "-"
    for factor, prefix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if per_second >= 0.9995 * factor:
            return _three_digits(per_second / factor) + prefix
    return f"{per_second:.{1 if per_second < 9.95 else 0}f}"


def duration(nanoseconds: float | None) -> str:
    if nanoseconds is None:
        return "-"
    for factor, unit in ((1, "ns"), (1e3, glyphs("µs", "us")), (1e6, "ms")):
        if nanoseconds < 999.5 * factor:
            return f"{_three_digits(nanoseconds / factor)} {unit}"
    if nanoseconds < 60e9:
        return f"{nanoseconds / 1e9:.1f} s"
    minutes, seconds = divmod(int(nanoseconds / 1e9), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 24:
        return f"{hours // 24}d {hours % 24:02}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s"


def counted(count: int, one: str, several: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else several or one + 's'}"
