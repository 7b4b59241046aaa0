"""The `resumer` command. Each subcommand's module is imported only when it runs, to keep start-up short."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import sys
from collections.abc import Sequence

from resumer.errors import ResumerError

_RUN = "a run directory, a job file or a run's name"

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


def _step(text: str) -> int | str:
    if text != "best" and not text.isdecimal():
        raise argparse.ArgumentTypeError("expected the number of a step, or best")
    return text if text == "best" else int(text)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="resumer",
        description="Run PyTorch jobs on Slurm so that an interrupted run ends where an uninterrupted one would.",
        epilog="Exit status: 0 success, 1 the run or the check failed, 2 bad input.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="store_true", help="print the version")
    commands = top.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str, **flags: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for flag, meaning in flags.items():
            sub.add_argument(f"--{flag.replace('_', '-')}", action="store_true", help=meaning)
        return sub

    def takes_changes(sub: argparse.ArgumentParser, meaning: str) -> None:
        sub.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=meaning)

    def takes_job(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("job", metavar="JOB", help="the job file")
        takes_changes(sub, "override a dotted key")

    def takes_step(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("--step", type=_step, metavar="N|best", help="default: the newest")

    local, wait, json = (
        "run on this machine, even if there is Slurm",
        "return when the run has ended",
        "print JSON",
    )

    sub = command("init", "Write a job file and a script to start from.")
    sub.add_argument("folder", nargs="?", default=".", metavar="FOLDER")

    takes_job(
        command(
            "submit", "Start a run, or continue it.", local=local, wait=wait,
            dry_run="print the job as understood and its batch script, and submit nothing",
            fresh="set the old run aside and start a new one",
            refresh_code="go on with the code as it is now",
        )
    )  # fmt: skip

    sub = command(
        "sbatch", "Submit an sbatch script as it is, or continue its run.",
        fresh="set the old run aside and start a new one",
        refresh_code="go on with the code as it is now",
    )  # fmt: skip
    takes_changes(sub, "set a key of the job file, such as checkpoint.every=5m")
    sub.add_argument(
        "words", nargs="*", metavar="WORD", help="sbatch's options, the script and its arguments"
    )

    takes_job(command("port", "Print a script's training loops, and their edit as a diff.", local=local))

    sub = command("status", "Show one run, or all of yours.", json=json, watch="keep showing")
    sub.add_argument("run", nargs="?", metavar="RUN", help=_RUN)
    sub.add_argument(
        "--sort",
        metavar="NAME",
        help='by a logged or swept value, or step; "max NAME" puts the highest first',
    )

    sub = command("logs", "Print the output of every attempt.")
    sub.add_argument("run", metavar="RUN", help=_RUN)
    sub.add_argument("-f", "--follow", action="store_true", help="keep printing until the run ends")
    sub.add_argument("--rank", type=int, default=0, metavar="N", help="default: 0")
    sub.add_argument("--attempt", type=int, metavar="N")

    for sub in (
        command(
            "checkpoints",
            "List a run's checkpoints.",
            check="read every byte",
            json=json,
        ),
        command("pause", "Save, stop and give the nodes back."),
        resume := command("resume", "Go on with a paused or failed run.", local=local, wait=wait),
        command("cancel", "Stop for good. Checkpoints are kept."),
        command("preempt", "A drill: save, requeue and resume."),
    ):
        sub.add_argument("run", metavar="RUN", help=_RUN)

    takes_changes(resume, "change a key of its job")

    sub = command("pull", "Rebuild a paused run from its mirror.")
    sub.add_argument("url", metavar="URL", help="the run's mirror")
    sub.add_argument("folder", metavar="DIR", help="the new run directory")
    takes_step(sub)
    sub.add_argument("--owner", type=int, metavar="N", help="pass over what later owners of the mirror sent")

    sub = command(
        "fork", "Make a new, paused run from a checkpoint.", refresh_code="with the code as it is now"
    )
    sub.add_argument("run", metavar="RUN", help=_RUN)
    sub.add_argument("new_dir", metavar="NEW_DIR", help="the new run's directory")
    takes_step(sub)
    takes_changes(sub, "change a key of its job")

    sub = command(
        "prune", "Remove checkpoints to free disk space.",
        dry_run="only say what would go", all="the best checkpoint and those of keep_every may go too",
    )  # fmt: skip
    sub.add_argument("runs", nargs="+", metavar="RUN", help=_RUN)
    sub.add_argument(
        "--keep", type=int, default=1, metavar="N", help="how many of the newest stay (default: 1)"
    )

    sub = command("verify", "Prove that a job resumes exactly.", local=local, json=json)
    takes_job(sub)
    sub.add_argument(
        "--steps", type=int, default=12, metavar="N", help="the length of the stretch (default: 12)"
    )

    sub = command(
        "debug",
        "Replay a run up to a step, and open the debugger.",
        refresh_code="with the code as it is now",
    )
    sub.add_argument("run", metavar="RUN", help=_RUN)
    sub.add_argument("--step", type=int, metavar="N", help="default: where the run has failed")
    sub.add_argument("--rank", type=int, metavar="R", help="default: 0, or the rank that has failed")

    sub = command("diff", "Find the step, the rank and the value at which two runs part.")
    sub.add_argument("run", metavar="RUN", help=_RUN)
    sub.add_argument("other", metavar="OTHER", help="the run to compare it with")

    sub = command("export", "Write a checkpoint in a format that other tools read.")
    sub.add_argument("run", metavar="RUN", help=_RUN)
    sub.add_argument("--to", required=True, metavar="FILE", help="NAME.safetensors, NAME.pt, or a new folder")
    takes_step(sub)
    sub.add_argument("--object", metavar="NAME", help="which tracked model, if there are several")

    sub = command("import", "Start a run from another tool's checkpoint.")
    takes_job(sub)
    sub.add_argument(
        "--from", required=True, dest="source", metavar="PATH", help="a file, or a checkpoint's folder"
    )
    sub.add_argument("--object", default="model", metavar="NAME", help="the tracked name of plain weights")

    sub = command(
        "doctor", "Say how long jobs get to save on this cluster.",
        probe="submit a short job that tries everything out", json=json,
    )  # fmt: skip
    sub.add_argument("run", nargs="?", metavar="RUN", help="also say whether this run's save fits")
    takes_changes(sub, "a key of the probe's job")

    sub = command("report", "Show where the time of runs went.", json=json)
    sub.add_argument("runs", nargs="+", metavar="RUN", help=_RUN)
    sub.add_argument("--output", metavar="FILE", help="write an HTML page")

    sub = command("metrics", "Print Prometheus metrics of all runs under some folders.")
    sub.add_argument("folders", nargs="+", metavar="DIR")
    sub.add_argument("--output", metavar="FILE", help="write them there, atomically")

    command("schema", "Print the JSON Schema of job files, for editors.")
    sub = command("completion", "Print a completion script for a shell.")
    sub.add_argument("shell", choices=["bash", "zsh"])
    return top


def main(argv: Sequence[str] | None = None) -> int:
    top = parser()
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["sbatch"] and words[1:2] not in (
        ["-h"],
        ["--help"],
    ):  # sbatch's options are not argparse's.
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

    step, is_export = getattr(arguments, "step", None), arguments.command == "export"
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
