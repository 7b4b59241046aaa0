"""From a job file to validated jobs: one, or one per member of a sweep."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import math
import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from resumer.errors import InputError
from resumer.job import checks, document, gpus, layers, placeholders, secrets, values
from resumer.job.document import YamlNode
from resumer.job.layers import Flat
from resumer.job.spec import KEYS, Job, Key, console_script

_PATHS = ("script", "workdir", "run_dir", "code.root", "python", "after_checkpoint.script", "mirror")
# Quoted text and escaped characters, which stay, or else a backslash at what was the end of a line.
_CONTINUATION = re.compile(
    r"""('[^']*'|"(?:\\.|[^"\\])*"|(?<=\S)\\ |\\[^\s])|\\[ \t]*(?:\n|$)|(?<=\s)\\ """, re.DOTALL
)

MAX_MEMBERS = 1000


_FIXED = ("name", "run_dir", "profile", "sweep")

Build = Callable[[Flat], Job]
Member = tuple[Job, dict[str, str]]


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

    members, parallel = _expand_sweep(flat["sweep"], build) if "sweep" in flat else (((build({}), {}),), None)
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
    """Return the job with the secrets in its commands moved into variables, like those in `env`."""
    env = {**os.environ, **job.env}
    args, in_args = secrets.conceal(job.args, env, "ARGS")
    container, in_container = secrets.conceal(job.container, env, "CONTAINER")
    after_args, in_after = secrets.conceal(job.after_checkpoint.args, env, "AFTER")
    sbatch, in_sbatch = secrets.conceal(job.sbatch, env, "SBATCH")
    command, in_command = secrets.conceal_script(job.command or "", env)
    return replace(
        job,
        args=tuple(args),
        container=tuple(container),
        after_checkpoint=replace(job.after_checkpoint, args=tuple(after_args)),
        sbatch=tuple(sbatch),
        command=command or None,
        env=job.env | in_sbatch | in_command | in_args | in_container | in_after,
    )


def load_recorded(path: Path) -> Job:
    """Load the job as a run directory recorded it. Today's site and user defaults play no part."""
    return _job(layers.flatten(document.read(path)), path)


def require_code(file: JobFile) -> None:
    """Raise if the code is missing. Call it only as that is about to be used: a snapshot needs no original."""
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
        words = shlex.split(_CONTINUATION.sub(r"\1", node.value)) if key.shape == "words" else [node.value]
        return tuple(map(parse, words))
    except ValueError as error:
        raise node.error(name, f"{error}. Write it as a list: [first, second].") from None


def _expand_sweep(node: YamlNode, build: Build) -> tuple[tuple[Member, ...], int | None]:
    """Return the members with their values, and how many may run at once.

    A member is the job with some keys replaced, which `build` does, and some arguments added.
    """
    block = _mapping(node, "sweep")
    for key, item in block.items():
        if key not in ("grid", "list", "parallel"):
            raise item.error(
                f"sweep.{key}", f"unknown key. {layers.suggest(key, ['grid', 'list', 'parallel'])}"
            )
    if ("grid" in block) == ("list" in block):
        raise node.error("sweep", "expected either grid or list.")
    if "grid" in block:
        axes = {
            key: _list(item, f"sweep.{key}") for key, item in _mapping(block["grid"], "sweep.grid").items()
        }
        count = math.prod(map(len, axes.values()))
        points = (dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values()))
    else:
        items = _list(block["list"], "sweep.list")
        count = len(items)
        points = (_mapping(item, "sweep.list") for item in items)
    if count > MAX_MEMBERS:
        raise node.error("sweep", f"has {count} members, and the limit is {MAX_MEMBERS}. Split it.")
    plain = build({})
    members = tuple(_member(point, lambda keys: build(keys) if keys else plain) for point in points)
    if len({member.run_dir for member, _ in members}) < len(members):
        raise node.error("sweep", "two members have the same values. Remove one.")
    try:
        return members, values.positive(str(block["parallel"].value)) if "parallel" in block else None
    except ValueError as error:
        raise block["parallel"].error("sweep.parallel", f"{error}.") from None


def _member(point: dict[str, YamlNode], build: Build) -> Member:
    args = []
    env = {}
    swept = {}
    keys: Flat = {}
    for key, node in point.items():
        words = (
            [node.value]
            if isinstance(node.value, str)
            else [item.value for item in node.value if isinstance(item, YamlNode)]
        )
        is_job_key = (
            key.partition(".")[0].lower().replace("-", "_") in KEYS
            and not key.startswith("env.")
            and key[-1] != "="
        )
        if (
            not words
            or not all(isinstance(word, str) for word in words)
            or not (is_job_key or isinstance(node.value, str))
        ):
            raise node.error(f"sweep.{key}", "expected one value.")
        text = " ".join(map(str, words))
        added = []
        if is_job_key and key not in _FIXED:
            keys |= layers.flatten({key: node})
        elif key.endswith("=") or key.startswith("-"):
            added = [key + text] if key.endswith("=") else [key, text]
        elif re.fullmatch(r"env\.[A-Za-z_][A-Za-z0-9_]*", key):
            env[key[4:]] = text
        else:
            raise node.error(
                f"sweep.{key}",
                f"expected an option such as --{key} or {key}=, env.NAME, or a key such as nodes.",
            )
        if secrets.conceal(added or text.split(), {}, "ARGS")[1] or (
            key.startswith("env.") and secrets.is_secret(key[4:], text)
        ):
            raise node.error(f"sweep.{key}", "looks like a secret, and would become a folder's name.")
        args += added
        swept[key.lstrip("-").removeprefix("env.").removesuffix("=")] = text
    job = build(keys)
    job = replace(job, args=(*job.args, *args), env=job.env | env)
    # Hydra and nanoGPT cannot take a second = in `key=value`. A member that exists keeps its folder.
    labels = [_label(swept, "=", ","), _label(swept, "-", "_")]
    if any(placeholders.PATTERN.search(argument.partition("=")[2]) for argument in job.args):
        labels.reverse()
    label = next((label for label in labels if os.path.exists(job.run_dir / label / "run.json")), labels[0])
    return replace(job, name=f"{job.name}/{label}", run_dir=job.run_dir / label), swept


def _label(swept: dict[str, str], within: str, between: str) -> str:
    """Name a member by its values and not its place, so that a grid can grow without moving the runs that exist."""
    label = between.join(sorted(f"{name}{within}{text}" for name, text in swept.items()))
    unfit = rf"[^\w.+\-{re.escape(within + between)}]"
    if len(label) > 100 or re.search(unfit, label):
        digest = hashlib.sha256(label.encode()).hexdigest()[:8]
        label = re.sub(unfit, "_", label)[:50] + f"-{digest}"
    return label


def _mapping(node: YamlNode, key: str) -> dict[str, YamlNode]:
    if not isinstance(node.value, dict) or not node.value:
        raise node.error(key, "expected `key: value` pairs.")
    return node.value


def _list(node: YamlNode, key: str) -> list[YamlNode]:
    if not isinstance(node.value, list) or not node.value:
        raise node.error(key, "expected a list with at least one entry.")
    return node.value
