"""`resumer sbatch`: take what sbatch takes, and print what it prints. All of resumer's own words go to stderr."""

from __future__ import annotations

import os
import re
import shlex
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import xxhash

from resumer.control import requests, submit
from resumer.control.prepare import Options
from resumer.errors import InputError
from resumer.job import layers
from resumer.job.document import YamlNode
from resumer.job.load import JobFile, load
from resumer.reports.text import aside, say
from resumer.rundir.enums import RunState
from resumer.rundir.layout import RunDir
from resumer.schedulers.slurm import arguments, commands, own_script
from resumer.schedulers.slurm.arguments import Option

_OUR_FLAGS = ("fresh", "refresh-code")
_NOT_PASSED_ON = (*_OUR_FLAGS, "set", "parsable", "quiet", "wait")
_SUBMIT_NOTHING = {"test-only", "usage", "version"}

_OF_THE_RUN = ("export", "export-file", "chdir", "wrap")
"""With other values of these options, the same script is another run."""
_NOT_SUPPORTED = {
    "clusters": "resumer follows a job only on the cluster that it talks to. Submit it from there.",
    "no-kill": "resumer has to hear of a lost node. Remove it.",
}


def sbatch_command(given: Namespace) -> int:
    """Start a script's run, or continue it."""
    if not commands.installed():
        raise InputError(
            "there is no sbatch here. To run a line on this machine, put it under `command` in a job file."
        )
    options, words = arguments.split("sbatch", given.words, _OUR_FLAGS)
    names = {option.name for option in options}
    theirs = [option for option in options if option.name not in _NOT_PASSED_ON]
    if names & _SUBMIT_NOTHING:
        os.execvp("sbatch", ["sbatch", *map(str, theirs), *words])
    file = _job_file(theirs, words, [option.value or "" for option in options if option.name == "set"])
    result = submit.submit(file, local=False, options=Options("fresh" in names, "refresh-code" in names))
    runs = [RunDir(job.run_dir) for job in file.members]
    for note in result.notes:
        aside(f"resumer: {note}")
    for job in result.jobs:
        saved = RunDir(job.run_dir).saved()
        if saved:
            aside(f"resumer: {job.name} goes on from step {saved.step}. --fresh would start a new run.")
    submission = (RunDir(result.jobs[0].run_dir) if result.jobs else runs[0]).submission()
    job_id = (submission.job_id or "").partition("_")[0] if submission else ""
    if "parsable" in names:
        say(job_id)
    elif result.jobs and "quiet" not in names:
        say(f"Submitted batch job {job_id}")
        aside(f"resumer: follow it with: resumer status {shlex.quote(os.path.relpath(file.job.run_dir))}")
    if "wait" not in names:
        return 0
    ended = requests.wait(runs)
    for status in ended:
        if status.error:
            aside(f"error: {status.error}")
    return int(any(status.state != RunState.COMPLETED for status in ended))


def _job_file(options: Sequence[Option], words: Sequence[str], overrides: Sequence[str]) -> JobFile:
    """Return the job that an sbatch command line stands for. `words` are the script and its arguments."""
    wrapped = [option.value for option in options if option.name == "wrap"]
    path = Path("wrap" if wrapped or not words else words[0])
    text = f"#!/bin/sh\n{wrapped[-1]}\n" if wrapped else _read(words)
    in_header = own_script.options_in(text)
    _require_supported(options, in_header, overrides)
    from_shell = {"job-name": os.environ.get("SBATCH_JOB_NAME"), "array": os.environ.get("SBATCH_ARRAY_INX")}
    values = {option.name: option.value for option in in_header}
    values |= {name: value for name, value in from_shell.items() if value}
    values |= {option.name: option.value for option in options}
    passed_on = [str(option) for option in options if option.name not in ("wrap", "array", "job-name")]
    given = {
        "name": _name(path, options, words[1:]),
        "command": text,
        "args": list(words[1:]),
        "sbatch": [f"--job-name={values.get('job-name') or path.name}", *passed_on],
    }
    flat = {key: _node(value, str(path)) for key, value in given.items()}
    file = replace(load(Path.cwd() / path.name, overrides, flat), path=Path(os.path.abspath(path)))
    return _as_array(file, values["array"] or "") if "array" in values else file


def _node(value: Sequence[str], where: str) -> YamlNode:
    return YamlNode(value if isinstance(value, str) else [YamlNode(word, where) for word in value], where)


def _read(words: Sequence[str]) -> str:
    if not words:
        raise InputError(
            "no script follows the options. Check their spelling, and name it as in `resumer sbatch train.sh`."
        )
    try:
        text = os.fsdecode(Path(words[0]).read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {words[0]}: {error.strerror}.") from None
    if not text.startswith("#!") or "\0" in text:
        raise InputError(
            f"{words[0]} is no batch script. Save it as UTF-8 with no byte order mark, and begin it with #!/bin/bash."
        )
    if "\r\n" in text:
        raise InputError(
            f"{words[0]} has Windows line breaks, which sbatch refuses. Convert it with dos2unix."
        )
    if any(re.match(r"#SBATCH\s+(hetjob|packjob)", line) for line in own_script.header_of(text)):
        raise InputError(f"{words[0]} is a heterogeneous job, which resumer does not support.")
    return text


def _require_supported(
    options: Sequence[Option], in_header: Sequence[Option], overrides: Sequence[str]
) -> None:
    for option in (*options, *in_header):
        if option.name in _NOT_SUPPORTED:
            raise InputError(f"--{option.name}: {_NOT_SUPPORTED[option.name]}")
    for option in in_header:
        if option.name in ("wait", "quiet", "test-only"):
            raise InputError(f"#SBATCH {option}: pass this option on the command line instead.")
    for key in layers.overridden(overrides):
        if key.partition(".")[0] in layers.OF_THE_SCRIPT:
            raise InputError(f"--set {key}: the script and sbatch's own options set that. Leave it out.")


def _name(script: Path, options: Sequence[Option], args: Sequence[str]) -> str:
    """Return the same name for the same script and arguments, and another for any others."""
    folder = os.path.relpath(script.parent)
    marks = [*args, *(str(option) for option in options if option.name in _OF_THE_RUN)]
    if folder == "." and not marks:
        return script.stem
    return f"{script.stem}-{xxhash.xxh3_64_hexdigest(ascii([folder, marks]).encode())[:8]}"


def _as_array(file: JobFile, indexes: str) -> JobFile:
    """Make a member of a sweep for each index."""
    ranges, _, limit = indexes.partition("%")
    numbers: set[int] = set()
    for part in ranges.split(","):
        match = re.fullmatch(r"([0-9]{1,7})(?:-([0-9]{1,7})(?::([1-9][0-9]*))?)?", part)
        in_part = range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)) if match else ()
        if not in_part or (limit and not limit.isdecimal()):
            raise InputError(f"--array={indexes}: expected indexes such as 0-7, 1,3,5 or 0-15:4%2.")
        numbers.update(in_part)
    job = file.job
    members = tuple(
        replace(
            job,
            name=f"{job.name}/{number}",
            run_dir=job.run_dir / str(number),
            sbatch=(*job.sbatch, f"{own_script.ARRAY}{number}"),
        )
        for number in sorted(numbers)
    )
    swept = {member.run_dir: {"task": member.run_dir.name} for member in members}
    return replace(file, members=members, parallel=int(limit) if limit else None, swept=swept)
