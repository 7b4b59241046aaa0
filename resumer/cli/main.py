"""The `resumer` command. Each subcommand's module is imported only when it runs, to keep start-up short."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import sys
from collections.abc import Sequence

from resumer.cli.options import parser
from resumer.errors import ResumerError

_COMMANDS_BY_MODULE = {
    "job_file": ("init", "port", "schema"),
    "submit": ("submit", "resume"),
    "sbatch": ("sbatch",),
    "status": ("status", "logs"),
    "checkpoints": ("checkpoints", "prune"),
    "runs": ("pause", "cancel", "preempt", "fork", "pull"),
    "exchange": ("export", "import"),
    "checks": ("verify", "doctor"),
    "replay": ("debug", "diff"),
    "report": ("report", "metrics"),
    "main": ("completion",),
}
"""The module has a function NAME_command for each, which returns the exit status, or None for 0."""


def main(argv: Sequence[str] | None = None) -> int:
    top = parser()
    words = list(sys.argv[1:] if argv is None else argv)
    wants_help = words[1:2] in (["-h"], ["--help"])
    if words[:1] == ["sbatch"] and not wants_help:  # sbatch's options are not argparse's.
        arguments = argparse.Namespace(command="sbatch", version=False, words=words[1:])
    else:
        arguments = top.parse_args(words)
    if arguments.version:
        from importlib.metadata import version

        print(f"resumer {version('resumer')}")
        return 0
    if not arguments.command:
        top.print_help()
        return 2
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    command = arguments.command
    home = next(name for name, commands in _COMMANDS_BY_MODULE.items() if command in commands)
    try:
        with contextlib.ExitStack() as stack:
            if command in ("status", "checkpoints", "export") and "://" in (arguments.run or ""):
                arguments.run = _borrow(arguments, stack)
            module = importlib.import_module(f"resumer.cli.{home}")
            return int(getattr(module, f"{command}_command")(arguments) or 0)
    except ResumerError as error:
        return _fail(str(error), error.exit_status)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or Python would complain once more as it exits.
        return 0
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error), 1)
    except KeyboardInterrupt:
        return 130


def completion_command(arguments: argparse.Namespace) -> None:
    """Print a completion script for a shell."""
    import shtab

    script = shtab.complete(parser(), arguments.shell)
    # Most arguments are paths, and bash completes those only if it is told to fall back on them.
    print(script + ("\ncompopt -o default resumer" if arguments.shell == "bash" else ""))


def _borrow(arguments: argparse.Namespace, stack: contextlib.ExitStack) -> str:
    """Copy a run that is given by the URL of its mirror to a temporary folder, and return that."""
    from resumer.mirror import pull

    step = getattr(arguments, "step", None)
    is_export = arguments.command == "export"
    borrowed = pull.borrowed(
        arguments.run.rstrip("/"),
        step,
        with_tensors=is_export or getattr(arguments, "check", False),
        all_steps=arguments.command == "checkpoints",
    )
    arguments.step = None
    return str(stack.enter_context(borrowed).path)


def _fail(message: str, status: int) -> int:
    from resumer.reports.text import printable

    print(f"error: {printable(message, lines=True)}", file=sys.stderr)
    return status
