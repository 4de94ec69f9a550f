"""The command line, and its help."""

import argparse
import math
from typing import Any, NoReturn

from tensord import _native
from tensord._ctl.text import printable

EPILOG = """\
examples:
  tensorctl load train data.npz --batch-size 60000
  tensorctl show train
  tensorctl save replay replay.tensord && tensorctl stop

exit status:
  0  success
  1  failure
  2  a mistake on the command line
  3  no daemon is running
  4  stop was refused, because data is unsaved

Only load starts the user's own daemon. `tensorctl COMMAND --help` says more."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"tensorctl: {printable(message)}; see {self.prog} --help\n")


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return seconds


def _sizes(text: str) -> tuple[int, ...]:
    parts = text.split(",") if text else []
    if not all(part.strip().isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a batch size such as 60000 or 100,50")
    return tuple(map(int, parts))


def _key(text: str) -> str | tuple[str, ...]:
    return tuple(text.split("/")) if "/" in text else text


def _add_common(to: argparse.ArgumentParser, default: Any) -> None:
    group = to.add_argument_group("common options")
    group.add_argument(
        "--socket",
        metavar="PATH",
        default=default,
        help="the daemon's socket (default: $TENSORD_SOCKET, else the user's own daemon)",
    )
    group.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=_seconds,
        default=default,
        help="how long to wait for each answer (default: 10, but no limit for a load, a save or "
        "a stop)",
    )
    group.add_argument(
        "--json", action="store_true", default=default, help="print JSON, for scripts"
    )


def parser() -> argparse.ArgumentParser:
    root = _Parser(
        prog="tensorctl",
        description="Looks into a running tensord, and manages its data.",
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    root.add_argument("--version", action="version", version=f"tensorctl {_native.VERSION}")
    _add_common(root, None)
    commands = root.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )

    def command(name: str, summary: str, description: str) -> argparse.ArgumentParser:
        made = commands.add_parser(name, help=summary, description=description)
        _add_common(made, argparse.SUPPRESS)  # so that what came before the command stands
        return made

    ls = command(
        "ls",
        "list the names",
        "Lists each name with its kind, batch size or length, memory and device, and whether it "
        "has changed since it was last saved or loaded.",
    )
    ls.add_argument("patterns", metavar="PATTERN", nargs="*", help="only names like 'run-*'")

    show = command(
        "show",
        "show the keys or settings of a name",
        "Shows the key tree with dtypes, shapes and sizes; for a queue or a replay buffer, its "
        "settings, counts and who waits on it. It takes no item and samples no row.",
    )
    show.add_argument("name", metavar="NAME")

    top = command(
        "top",
        "watch memory, rates, latency and who waits for what",
        "Shows memory by name and by process, rates, latency and who waits for what, until q or "
        "Ctrl-C. With --once or --json, or if the output is not a terminal, it measures for one "
        "interval and prints one frame.",
    )
    top.add_argument(
        "--interval",
        metavar="SECONDS",
        type=_seconds,
        default=1.0,
        help="the time between frames (default: 1)",
    )
    top.add_argument("--once", action="store_true", help="print one plain frame")

    stats = command(
        "stats",
        "print the daemon's counters",
        "Prints memory, and the counts and latency of each operation since the daemon started.",
    )
    stats.add_argument("--prometheus", action="store_true", help="use Prometheus's text format")

    load = command(
        "load",
        "load a file under a name",
        "Loads a file, and replaces NAME once all of it has been read. If no socket is named, it "
        "starts the user's own daemon when that is not running.",
    )
    load.add_argument("name", metavar="NAME")
    load.add_argument("path", metavar="FILE")
    load.add_argument("--format", help="the file's format (default: by its extension)")
    load.add_argument(
        "--batch-size", metavar="N[,N...]", type=_sizes, help="the leading sizes of every key"
    )
    load.add_argument(
        "--keys",
        metavar="KEY",
        type=_key,
        action="append",
        help="load only this key, and repeat the option for more; write a nested key as next/obs",
    )
    load.add_argument("--device", help="where to put it: cpu, cuda or cuda:N")
    load.add_argument(
        "--memory", metavar="SIZE", help="raise the budget of the user's own daemon, as in 32GiB"
    )

    save = command(
        "save",
        "save a name to a file",
        "Saves NAME as it is at one moment, and replaces FILE atomically. Only a .tensord "
        "snapshot holds everything, queues and replay buffers included.",
    )
    save.add_argument("name", metavar="NAME")
    save.add_argument("path", metavar="FILE")
    save.add_argument("--format", help="the file's format (default: by its extension)")

    rm = command(
        "rm",
        "delete names",
        "Deletes names, saved or not. Their memory is freed once no process holds it.",
    )
    rm.add_argument("names", metavar="NAME", nargs="+")
    rm.add_argument("-f", "--force", action="store_true", help="ignore names that do not exist")

    stop = command(
        "stop",
        "stop the daemon, unless data is unsaved",
        "Stops the daemon and waits until it has gone. It refuses if that would discard unsaved "
        "data. A daemon with --state-dir saves as it stops, so there only data on a GPU is in the "
        "way. Only the daemon's own user and root may stop it.",
    )
    stop.add_argument("-f", "--force", action="store_true", help="discard unsaved data")
    return root
