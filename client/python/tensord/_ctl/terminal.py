"""Takes over the terminal, and gives it back however that ends."""

import os
import select
import signal
import sys
import termios
import tty
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from tensord._ctl.frame import Line
from tensord._ctl.text import width

# The other screen, without a cursor or wrapping; and back.
ENTER, LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"
STYLES = {"": "", "title": "1", "heading": "7", "faint": "2", "warning": "1;31"}


def is_usable() -> bool:
    return bool(sys.stdout and sys.stdout.isatty()) and os.environ.get("TERM") != "dumb"


def _write(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()


class Screen:
    def __init__(self, signals: int) -> None:
        self._signals = signals  # readable after one
        self._keys = [0] if os.isatty(0) else []
        self._modes = termios.tcgetattr(0) if self._keys else None

    def enter(self) -> None:
        if self._modes:
            tty.setcbreak(0, termios.TCSANOW)
        _write(ENTER)

    def leave(self) -> None:
        with suppress(OSError, termios.error):  # the terminal may have gone
            if self._modes:
                termios.tcsetattr(0, termios.TCSAFLUSH, self._modes)
            _write(LEAVE)

    def size(self) -> tuple[int, int]:
        columns, lines = os.get_terminal_size(sys.stdout.fileno())
        return columns or 80, lines or 24

    def draw(self, lines: Iterable[Line], columns: int, height: int) -> None:
        """Over what is there and in one write, so that nothing flickers."""
        rows = [*lines, *[Line("")] * height][:height]
        parts = []
        for at, (text, style) in enumerate(rows, 1):
            code = "1" if style == "warning" and os.environ.get("NO_COLOR") else STYLES[style]
            parts.append(f"\x1b[{at};1H\x1b[{code}m{text}{' ' * (columns - width(text))}\x1b[m")
        _write("".join(parts))

    def wants_more(self, seconds: float) -> bool:
        """Waits that long, or for a key or a signal."""
        ready, _, _ = select.select([self._signals, *self._keys], [], [], max(seconds, 0))
        if self._signals in ready and signal.SIGTSTP in os.read(self._signals, 256):
            self.leave()
            handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTSTP)
            signal.signal(signal.SIGTSTP, handler)
            self.enter()
            return True
        if 0 not in ready:
            return True
        typed = os.read(0, 256)
        return bool(typed) and b"q" not in typed.lower()


def _end(number: int, _: object) -> None:
    raise SystemExit(128 + number)


@contextmanager
def screen() -> Iterator[Screen]:
    with ExitStack() as stack:
        ends = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        for end in ends:
            stack.callback(os.close, end)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(ends[1]))
        for number in (signal.SIGWINCH, signal.SIGTSTP):
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            stack.callback(signal.signal, number, signal.signal(number, _end))
        made = Screen(ends[0])
        stack.callback(made.leave)
        made.enter()
        yield made
