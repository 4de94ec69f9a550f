"""tensorctl: looks into a running daemon, and manages its data."""

import io
import os
import signal
import sys
from collections.abc import Sequence

from tensord._ctl.arguments import parser
from tensord._ctl.commands import COMMANDS, FAILED, Failure, complain
from tensord._ctl.text import quoted
from tensord._errors import Error
from tensord._formats.advice import for_command_line


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            options = parser().parse_args(arguments)
            with for_command_line():
                return COMMANDS[options.command](options) or 0
        finally:
            _flush()
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Failure as failure:
        complain(str(failure))
        return failure.status
    except Error as error:
        complain(str(error))
    except OSError as error:
        about = f"{quoted(str(error.filename))}: " if error.filename else ""
        complain(about + (error.strerror or str(error)))
    except Exception as error:  # a file format's library may raise anything
        complain(f"{type(error).__name__}: {error}")
    return FAILED


def _flush() -> None:
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:  # or the interpreter would try again as it exits, and say so
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
