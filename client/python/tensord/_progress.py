"""A progress bar on standard error."""

import sys
import time

WIDTH = 30


class Progress:
    """Redraws one line on a terminal or in a notebook, and adds a line now and then to a log."""

    def __init__(self, label: str, total: int, unit: str) -> None:
        self._label, self._total, self._unit = label, total, unit
        self._redraws = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._start = self._drawn = time.monotonic()

    def show(self, done: int) -> None:
        now = time.monotonic()
        is_last = done >= self._total
        if not is_last and now - self._drawn < (0.1 if self._redraws else 10):
            return
        self._drawn = now
        bar = ("#" * (WIDTH * done // max(self._total, 1))).ljust(WIDTH, ".")
        counts = f"{done:,}/{self._total:,} {self._unit}"
        line = f"{self._label} [{bar}] {counts}, {now - self._start:.0f} s"
        sys.stderr.write("\r" * self._redraws + line + "\n" * (is_last or not self._redraws))
        sys.stderr.flush()
