"""From a job file to validated jobs: one, or one per member of a sweep."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from resumer.errors import InputError
from resumer.job import checks, document, gpus, layers, placeholders, secrets, sweep, values
from resumer.job.document import YamlNode
from resumer.job.layers import Flat
from resumer.job.spec import Job, Key, console_script

_PATHS = ("script", "workdir", "run_dir", "code.root", "python", "after_checkpoint.script", "mirror")
# Quoted text and escaped characters, which stay, or else a backslash at what was the end of a line.
_CONTINUATION = re.compile(
    r"""('[^']*'|"(?:\\.|[^"\\])*"|(?<=\S)\\ |\\[^\s])|\\[ \t]*(?:\n|$)|(?<=\s)\\ """, re.DOTALL
)


@dataclass(frozen=True)
class JobFile:
    path: Path
    job: Job
    members: tuple[Job, ...]
    """The runs to start: the job itself, unless it is a sweep."""
    parallel: int | None
    origins: dict[str, str]
    """Where each value that is not a default was set."""
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    swept: dict[Path, dict[str, str]]
    """Each member's values, by its run directory."""

    @property
    def is_sweep(self) -> bool:
        return self.members != (self.job,)


def load(path: Path, overrides: Sequence[str] = (), given: Flat | None = None) -> JobFile:
    flat = layers.stack(path, overrides, given)
    notes: list[str] = []

    def build(replaced: Flat) -> Job:
        return _checked(_expanded({**flat, **replaced}, path), path, notes)

    members, parallel = sweep.expand(flat["sweep"], build) if "sweep" in flat else (((build({}), {}),), None)
    jobs = tuple(_concealed(member) for member, _ in members)
    warnings = [*(text for job in jobs for text in checks.warnings(job)), *checks.shared_outputs(jobs)]
    return JobFile(
        Path(os.path.abspath(path)),
        _concealed(build({})),
        jobs,
        parallel,
        {key: node.where for key, node in flat.items()},
        tuple(dict.fromkeys(notes)),
        tuple(dict.fromkeys(warnings)),
        {member.run_dir: swept for member, swept in members},
    )


def load_changed(recorded: Path, overrides: Sequence[str], run_dir: Path) -> Job:
    """Load a recorded job for another run directory. Paths in `overrides` are relative to the current folder."""
    here = Path.cwd() / "job.yaml"
    changes = layers.overridden(overrides)
    if misplaced := changes.keys() & {"run_dir", "sweep", "profile"}:
        raise InputError(f"--set {misplaced.pop()} does not apply to a run that exists. Leave it out.")
    place = {
        "name": YamlNode(run_dir.name, "the new folder"),
        "run_dir": YamlNode(str(run_dir), "the new folder"),
    }
    flat = {**layers.flatten(document.read(recorded)), **place, **_expanded(changes, here)}
    return _concealed(_checked(layers.without_unset(flat), here, []))


def _checked(flat: Flat, path: Path, notes: list[str]) -> Job:
    job = _job(flat, path)
    if job.time and "preemption.warning" not in flat and job.preemption.warning > job.time / 4:
        warning = job.time / 4
        job = replace(job, preemption=replace(job.preemption, warning=warning))
        notes.append(
            f"the warning comes {values.show_duration(warning)} before the time limit, since the usual "
            "2m would take too much of it. Set preemption.warning to change that."
        )
    checks.require_sound(job, flat, path)
    if "procs_per_node" not in flat and (count := gpus.per_node(job) or 0) > job.procs_per_node:
        notes.append(
            f"each node has {int(count)} GPUs, but one rank. Set procs_per_node, or use gpus_per_node."
        )
    if "cpus-per-gpu" in job.slurm and "cpus_per_proc" not in flat:
        job = replace(job, cpus_per_proc=gpus.cpus_per_node(job) // job.procs_per_node)
    return job


def _expanded(flat: Flat, path: Path) -> Flat:
    """Fill in the variables in paths. One that exists as it is written stays: a run may have that name."""
    env = {name: value for name, value in os.environ.items() if value}
    for key, node in flat.items():
        if key.startswith("env.") and isinstance(node.value, str) and node.value:
            with contextlib.suppress(placeholders.UnsetVariable):  # It may be set only on the nodes.
                env[key.removeprefix("env.")] = placeholders.expand_variables(node.value, env)

    def expand(key: str, node: YamlNode) -> YamlNode:
        if not isinstance(node.value, str) or os.path.lexists(path.parent / os.path.expanduser(node.value)):
            return node
        try:
            return replace(node, value=placeholders.expand_variables(node.value, env))
        except placeholders.UnsetVariable as name:
            problem = f"${name} is not set. Export it before you submit, or write the path out."
            raise node.error(key, problem) from None

    return {key: expand(key, node) if key in _PATHS else node for key, node in flat.items()}


def _concealed(job: Job) -> Job:
    """Secrets in the commands travel as variables, like those in `env`."""
    env = {**os.environ, **job.env}
    args, in_args = secrets.conceal(job.args, env, "ARGS")
    container, in_container = secrets.conceal(job.container, env, "CONTAINER")
    after_args, in_after = secrets.conceal(job.after_checkpoint.args, env, "AFTER")
    sbatch, in_sbatch = secrets.conceal(job.sbatch, env, "SBATCH")
    command, in_command = secrets.conceal_script(job.command or "", env)
    job = replace(job, after_checkpoint=replace(job.after_checkpoint, args=tuple(after_args)))
    job = replace(job, sbatch=tuple(sbatch), command=command or None, env=job.env | in_sbatch | in_command)
    return replace(
        job, args=tuple(args), container=tuple(container), env=job.env | in_args | in_container | in_after
    )


def load_recorded(path: Path) -> Job:
    """Load the job as a run directory recorded it. Today's site and user defaults play no part."""
    return _job(layers.flatten(document.read(path)), path)


def require_code(file: JobFile) -> None:
    """Checked only when the code is about to be used: a run that has a snapshot needs no original."""
    job = file.job
    if job.script and not _may_exist(job):
        nearby = [found.name for found in (job.workdir / job.script).parent.glob("*.py")]
        hint = layers.suggest(job.script.name, nearby) if nearby else ""
        hint = hint if hint.startswith("Did") else "Paths are relative to the job file; arguments go in args."
        what = "is not a file" if job.own_script else "is not a file, nor an installed console script"
        raise InputError(f"{file.origins['script']}: script: {job.script} {what}. {hint}")
    evaluator = job.after_checkpoint.script
    if evaluator and not os.path.isfile(evaluator):
        raise InputError(
            f"{file.origins['after_checkpoint.script']}: after_checkpoint.script: {evaluator} is not a file."
        )
    for key, folder in (("workdir", job.workdir), ("code.root", job.code.root)):
        if folder and not os.path.isdir(folder):
            raise InputError(f"{file.origins.get(key, file.path)}: {key}: {folder} is not a folder.")


def _may_exist(job: Job) -> bool:
    """Return False if the script is surely missing. Only the nodes can look into another environment."""
    if job.own_script:
        return os.path.isfile(job.own_script)
    return bool(job.python or job.container or job.setup or console_script(str(job.script)))


def _job(flat: Flat, path: Path) -> Job:
    job: Job = _section(Job, flat, "")
    base = Path(os.path.realpath(path.parent))

    def absolute(relative: Path) -> Path:
        return Path(os.path.normpath(base / relative))

    after = job.after_checkpoint
    if bool(after.script) != bool(after.every):
        given = "after_checkpoint.script" if after.script else "after_checkpoint.every"
        raise flat[given].error(
            given, "after_checkpoint needs both `script` and `every`, such as `every: 1000 steps`."
        )
    name = job.name or path.stem
    if "run_dir" not in flat and ("/" in name or name in (".", "..") or len(os.fsencode(name)) > 200):
        raise flat.get("name", YamlNode("", str(path))).error(
            "name", "cannot name a folder. Choose another, or set run_dir."
        )
    is_bare_name = job.script is not None and job.script == Path(job.script.stem)
    is_installed = is_bare_name and not os.path.lexists(base / str(job.script))
    return replace(
        job,
        name=name,
        script=job.script if is_installed else job.script and absolute(job.script),
        workdir=absolute(job.workdir),
        run_dir=Path(os.path.realpath(base / (job.run_dir if "run_dir" in flat else Path("runs", name)))),
        procs_per_node=job.procs_per_node or int(job.gpus_per_node or 1),
        python=str(absolute(Path(job.python).expanduser()))
        if job.python and "/" in job.python
        else job.python,
        after_checkpoint=replace(after, script=after.script and absolute(after.script)),
        mirror=str(absolute(Path(job.mirror).expanduser()))
        if job.mirror and "://" not in job.mirror
        else job.mirror,
        code=replace(job.code, root=job.code.root and absolute(job.code.root)),
    )


def _section(section: Any, flat: Flat, prefix: str) -> Any:
    given: dict[str, Any] = {}
    for item in fields(section):
        name = prefix + item.name
        key = item.metadata["key"]
        if key.shape == "section":
            given[item.name] = _section(item.default_factory, flat, f"{name}.")
        elif key.shape == "table":
            entries = {k: node for k, node in flat.items() if k.startswith(f"{name}.")}
            given[item.name] = {k[len(name) + 1 :]: _text(k, node) for k, node in entries.items()}
        elif name in flat:
            given[item.name] = _value(name, key, flat[name])
    return section(**given)


def _text(name: str, node: YamlNode) -> str:
    if not isinstance(node.value, str):
        raise node.error(name, "expected one value. Quote text that holds a colon and a space, [ or {.")
    return node.value


def _value(name: str, key: Key, node: YamlNode) -> Any:
    def parse(text: str) -> Any:
        try:
            return key.parse(text)
        except ValueError as error:
            raise node.error(name, f"found {text!r}, but {error}.") from None

    if key.shape == "scalar":
        return parse(_text(name, node))
    if name == "allow_changes" and isinstance(node.value, str):
        return tuple(map(parse, node.value.replace(",", " ").split()))
    if isinstance(node.value, list):
        return tuple(parse(_text(name, item)) for item in node.value)
    if isinstance(node.value, dict):
        raise node.error(name, "expected a list, such as [first, second].")
    try:
        return tuple(
            map(
                parse,
                shlex.split(_CONTINUATION.sub(r"\1", node.value)) if key.shape == "words" else [node.value],
            )
        )
    except ValueError as error:
        raise node.error(name, f"{error}. Write it as a list: [first, second].") from None
