"""The `resumer` command and its options. A subcommand's module is imported only when it runs, for a quick start."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Sequence

from resumer.errors import ResumerError

_COMMANDS_BY_MODULE = {
    "submit": ("init", "submit", "resume"),
    "status": ("status", "logs", "report", "metrics"),
    "checkpoints": ("checkpoints", "prune"),
    "runs": ("pause", "cancel", "preempt", "fork", "pull"),
    "exchange": ("export", "import"),
    "replay": ("debug",),
    "main": ("schema", "completion"),
    **{name: (name,) for name in ("sbatch", "port", "verify", "diff", "doctor")},
}
"""The module has a function NAME_command for each, which returns the exit status, or None for 0."""

_RUN = "a run directory, a job file or a run's name"
_LOCAL = "run on this machine, even if there is Slurm"
_WAIT = "return when the run has ended"
_JSON = "print JSON"

_Add = Callable[..., argparse.ArgumentParser]
"""Adds a command, given its name, its summary, and the meaning of each of its flags."""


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


def schema_command(arguments: argparse.Namespace) -> None:
    """Print the JSON Schema of job files."""
    from resumer.job.render import schema
    from resumer.reports.text import print_json

    print_json(schema())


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
    from resumer.reports.text import aside

    aside(f"error: {message}")
    return status


def parser() -> argparse.ArgumentParser:
    """Declare the commands and their options, in the order of `resumer --help`."""
    top = argparse.ArgumentParser(
        prog="resumer",
        description="Run PyTorch jobs on Slurm so that an interrupted run ends where an uninterrupted one would.",
        epilog="Exit status: 0 success, 1 the run or the check failed, 2 bad input.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="store_true", help="print the version")
    commands = top.add_subparsers(dest="command", metavar="COMMAND")

    def add(name: str, summary: str, **flags: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for flag, meaning in flags.items():
            sub.add_argument(f"--{flag.replace('_', '-')}", action="store_true", help=meaning)
        return sub

    _add_for_starting(add)
    _add_for_runs(add)
    _add_for_exactness(add)
    _add_for_exchange(add)
    _add_for_operators(add)
    _add_for_editors(add)
    return top


def _add_for_starting(add: _Add) -> None:
    sub = add("init", "Write a job file and a script to start from.")
    sub.add_argument("folder", nargs="?", default=".", metavar="FOLDER")

    _takes_job(
        add(
            "submit", "Start a run, or continue it.", local=_LOCAL, wait=_WAIT,
            dry_run="print the job as understood and its batch script, and submit nothing",
            fresh="set the old run aside and start a new one",
            refresh_code="go on with the code as it is now",
        )
    )  # fmt: skip

    sub = add(
        "sbatch", "Submit an sbatch script as it is, or continue its run.",
        fresh="set the old run aside and start a new one",
        refresh_code="go on with the code as it is now",
    )  # fmt: skip
    _takes_changes(sub, "set a key of the job file, such as checkpoint.every=5m")
    sub.add_argument(
        "words", nargs="*", metavar="WORD", help="sbatch's options, the script and its arguments"
    )

    _takes_job(add("port", "Print a script's training loops, and their edit as a diff.", local=_LOCAL))


def _add_for_runs(add: _Add) -> None:
    sub = add("status", "Show one run, or all of yours.", json=_JSON, watch="keep showing")
    sub.add_argument("run", nargs="?", metavar="RUN", help=_RUN)
    sub.add_argument(
        "--sort",
        metavar="NAME",
        help='by a logged or swept value, or step; "max NAME" puts the highest first',
    )

    sub = add("logs", "Print the output of every attempt.")
    _takes_run(sub)
    sub.add_argument("-f", "--follow", action="store_true", help="keep printing until the run ends")
    sub.add_argument("--rank", type=int, default=0, metavar="N", help="default: 0")
    sub.add_argument("--attempt", type=int, metavar="N")

    _takes_run(add("checkpoints", "List a run's checkpoints.", check="read every byte", json=_JSON))
    _takes_run(add("pause", "Save, stop and give the nodes back."))
    sub = add("resume", "Go on with a paused or failed run.", local=_LOCAL, wait=_WAIT)
    _takes_run(sub)
    _takes_changes(sub, "change a key of its job")
    _takes_run(add("cancel", "Stop for good. Checkpoints are kept."))
    _takes_run(add("preempt", "A drill: save, requeue and resume."))

    sub = add("pull", "Rebuild a paused run from its mirror.")
    sub.add_argument("url", metavar="URL", help="the run's mirror")
    sub.add_argument("folder", metavar="DIR", help="the new run directory")
    _takes_step(sub)
    sub.add_argument("--owner", type=int, metavar="N", help="pass over what later owners of the mirror sent")

    sub = add("fork", "Make a new, paused run from a checkpoint.", refresh_code="with the code as it is now")
    _takes_run(sub)
    sub.add_argument("new_dir", metavar="NEW_DIR", help="the new run's directory")
    _takes_step(sub)
    _takes_changes(sub, "change a key of its job")

    sub = add(
        "prune", "Remove checkpoints to free disk space.",
        dry_run="only say what would go", all="the best checkpoint and those of keep_every may go too",
    )  # fmt: skip
    sub.add_argument("runs", nargs="+", metavar="RUN", help=_RUN)
    sub.add_argument(
        "--keep", type=int, default=1, metavar="N", help="how many of the newest stay (default: 1)"
    )


def _add_for_exactness(add: _Add) -> None:
    sub = add("verify", "Prove that a job resumes exactly.", local=_LOCAL, json=_JSON)
    _takes_job(sub)
    sub.add_argument(
        "--steps", type=int, default=12, metavar="N", help="the length of the stretch (default: 12)"
    )

    sub = add(
        "debug",
        "Replay a run up to a step, and open the debugger.",
        refresh_code="with the code as it is now",
    )
    _takes_run(sub)
    sub.add_argument("--step", type=int, metavar="N", help="default: where the run has failed")
    sub.add_argument("--rank", type=int, metavar="R", help="default: 0, or the rank that has failed")

    sub = add("diff", "Find the step, the rank and the value at which two runs part.")
    _takes_run(sub)
    sub.add_argument("other", metavar="OTHER", help="the run to compare it with")


def _add_for_exchange(add: _Add) -> None:
    sub = add("export", "Write a checkpoint in a format that other tools read.")
    _takes_run(sub)
    sub.add_argument("--to", required=True, metavar="FILE", help="NAME.safetensors, NAME.pt, or a new folder")
    _takes_step(sub)
    sub.add_argument("--object", metavar="NAME", help="which tracked model, if there are several")

    sub = add("import", "Start a run from another tool's checkpoint.")
    _takes_job(sub)
    sub.add_argument(
        "--from", required=True, dest="source", metavar="PATH", help="a file, or a checkpoint's folder"
    )
    sub.add_argument("--object", default="model", metavar="NAME", help="the tracked name of plain weights")


def _add_for_operators(add: _Add) -> None:
    sub = add(
        "doctor", "Say how long jobs get to save on this cluster.",
        probe="submit a short job that tries everything out", json=_JSON,
    )  # fmt: skip
    sub.add_argument("run", nargs="?", metavar="RUN", help="also say whether this run's save fits")
    _takes_changes(sub, "a key of the probe's job")

    sub = add("report", "Show where the time of runs went.", json=_JSON)
    sub.add_argument("runs", nargs="+", metavar="RUN", help=_RUN)
    sub.add_argument("--output", metavar="FILE", help="write an HTML page")

    sub = add("metrics", "Print Prometheus metrics of all runs under some folders.")
    sub.add_argument("folders", nargs="+", metavar="DIR")
    sub.add_argument("--output", metavar="FILE", help="write them there, atomically")


def _add_for_editors(add: _Add) -> None:
    add("schema", "Print the JSON Schema of job files, for editors.")
    sub = add("completion", "Print a completion script for a shell.")
    sub.add_argument("shell", choices=["bash", "zsh"])


def _takes_run(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("run", metavar="RUN", help=_RUN)


def _takes_changes(sub: argparse.ArgumentParser, meaning: str) -> None:
    sub.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=meaning)


def _takes_job(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("job", metavar="JOB", help="the job file")
    _takes_changes(sub, "override a dotted key")


def _takes_step(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--step", type=_step, metavar="N|best", help="default: the newest")


def _step(text: str) -> int | str:
    if text != "best" and not text.isdecimal():
        raise argparse.ArgumentTypeError("expected the number of a step, or best")
    return text if text == "best" else int(text)
