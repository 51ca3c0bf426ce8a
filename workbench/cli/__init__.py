"""The `workbench` command."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence

import workbench as wb
from workbench._display import printable
from workbench._files import as_path, check_destination
from workbench._lab import open_lab
from workbench.cli._parser import build_parser

__all__: list[str] = []


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's names need not fit the terminal's encoding
    if argv is None:  # the process is ours
        gc.freeze()  # so that the collector does not go through the imported modules again and again
        _stop_cleanly()
    parser = build_parser()
    arguments, others = parser.parse_known_args(argv)
    if others and arguments.command != "lab":
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    try:
        if getattr(arguments, "output", None):
            check_destination(as_path(arguments.output))  # before the work, not after it
        if arguments.command == "lab":
            open_lab(arguments.dir, others)
        else:
            arguments.run(arguments)
        sys.stdout.flush()
    except wb.WorkbenchError as error:
        print("\n".join(map(printable, f"workbench: error: {error}".splitlines())), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        with contextlib.suppress(OSError):  # the terminal may have gone
            print("workbench: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # piped into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _stop_cleanly() -> None:
    """A `kill` or a closed terminal acts as Ctrl-C does, which clears up. Under `nohup`, the latter stays ignored."""
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(number := getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
