"""Stack a job's sources: the site's defaults, the user's, a profile, the job file and `--set`."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from resumer.errors import InputError
from resumer.job import document, values
from resumer.job.document import YamlNode
from resumer.job.spec import KEYS

ASK_SLURM_EVERY = "ask_slurm_every"
SITE_FILE = "/etc/resumer/config.yaml"

# What people bring along from sbatch and torchrun.
_KNOWN_AS = {
    "mem": "memory",
    "gpus": "gpus_per_node",
    "gpu": "gpus_per_node",
    "cpus": "cpus_per_proc",
    "cpus_per_task": "cpus_per_proc",
    "nproc_per_node": "procs_per_node",
    "ntasks_per_node": "procs_per_node",
    "nnodes": "nodes",
    "job_name": "name",
    **{name: f"slurm.{name}" for name in ("partition", "account", "qos", "constraint", "gres", "exclude")},
}
_ONLY_IN_JOBS = ("name", "script", "module", "command", "sbatch", "args", "run_dir", "workdir", "sweep")
OF_THE_SCRIPT = (
    *("nodes", "procs_per_node", "gpus_per_node", "cpus_per_proc", "memory", "time", "hardware"),
    *("slurm", "srun", "setup", "python", "container", "workdir", "sweep", "args", "command", "sbatch"),
)
"""The keys whose work a user's own sbatch script does."""

Flat = dict[str, YamlNode]
"""Values by dotted key."""


def stack(path: Path, overrides: Sequence[str], given: Flat | None = None) -> Flat:
    """Merge the defaults, the profile, the file and the overrides. `given` stands in for the file's content."""
    own = (given or flatten(document.read(path))) | overridden(overrides)
    merged: Flat = {}
    profiles: dict[str, Flat] = {}
    for file in config_files():
        _read_config(file, merged, profiles)
    chosen = own.get("profile") or merged.get("profile")
    if chosen and not chosen.null:
        if not isinstance(chosen.value, str) or chosen.value not in profiles:
            files = " or ".join(map(str, config_files(existing=False)))
            raise chosen.error("profile", f"{files} defines no such profile. Found: {_listed(profiles)}.")
        merged.update(profiles[chosen.value])
    if "sbatch" in own:
        merged = {key: node for key, node in merged.items() if key.partition(".")[0] not in OF_THE_SCRIPT}
    return without_unset(merged | own)


def overridden(overrides: Sequence[str]) -> Flat:
    return {key: node for override in overrides for key, node in _override(override).items()}


def without_unset(flat: Flat) -> Flat:
    """Drop the empty values, which take back a default from below. In `env` one is a value like any other."""
    return {key: node for key, node in flat.items() if not node.null or key.startswith("env.")}


def flatten(mapping: dict[str, YamlNode], prefix: str = "") -> Flat:
    flat: Flat = {}
    for spelled, node in mapping.items():
        if not prefix and spelled.startswith(("x-", "_", ".")):
            continue  # a place to define anchors
        name = _canonical(prefix + spelled, node)
        if name in KEYS and KEYS[name].shape in ("section", "table"):
            if not isinstance(node.value, dict) and not node.null:
                raise node.error(name, "expected `key: value` pairs, with a space after each colon.")
            found = flatten(node.value, f"{name}.") if isinstance(node.value, dict) else {}
        else:
            found = {name: node}
        for key in found.keys() & flat.keys():
            raise found[key].error(key, f"is already set at {flat[key].where}. Keep one of them.")
        flat.update(found)
    return flat


def suggest(word: str, candidates: Iterable[str]) -> str:
    names = list(candidates)
    close = difflib.get_close_matches(word, names, n=1)
    return f"Did you mean {close[0]}?" if close else f"The keys are: {_listed(names)}."


def _listed(names: Iterable[str]) -> str:
    return ", ".join(names) or "none"


def _canonical(spelled: str, node: YamlNode) -> str:
    head, dot, rest = spelled.strip().partition(".")
    head = head.lower().replace("-", "_")
    if dot and head == "env":
        return f"env.{rest}"
    if dot and head in ("slurm", "srun"):
        return f"{head}." + rest.lower().replace("_", "-").removeprefix("--")
    if dot and head == "after_checkpoint" and rest.lower().startswith("slurm."):
        return f"{head}.{_canonical(rest, node)}"
    name = head + dot + rest.lower().replace("-", "_")
    if name in KEYS:
        return name
    nested = next((key for key in KEYS if key.endswith(f".{name}")), None)
    if better := _KNOWN_AS.get(name, nested):
        raise node.error(spelled, f"unknown key. Did you mean {better}?")
    siblings = [key for key in KEYS if key.rpartition(".")[0] == (head if dot and head in KEYS else "")]
    raise node.error(spelled, f"unknown key. {suggest(name, siblings)}")


def _override(text: str) -> Flat:
    spelled, equals, value = text.partition("=")
    where = f"--set {spelled}"
    if not equals or not spelled:
        raise InputError(f"--set {text}: expected KEY=VALUE, such as slurm.partition=low.")
    node = YamlNode(value, where, null=not value)
    name = _canonical(spelled, node)
    key = KEYS.get(name)
    if key and key.shape != "scalar" and value.startswith(("[", "{")):
        node = document.parse(value, where)
    return flatten({name: node})


def config_files(existing: bool = True) -> list[Path]:
    home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    files = [Path(os.environ.get("RESUMER_SITE_CONFIG") or SITE_FILE), home / "resumer" / "config.yaml"]
    return [file for file in files if not existing or os.path.exists(file)]


def _read_config(file: Path, defaults: Flat, profiles: dict[str, Flat]) -> None:
    for name, node in document.read(file).items():
        if name == "defaults":
            defaults.update(_shared_values(name, node))
        elif name == "profiles":
            for profile, body in _mapping(name, node).items():
                profiles.setdefault(profile, {}).update(_shared_values(profile, body))
        elif name != ASK_SLURM_EVERY and not name.startswith("x-"):
            raise node.error(name, f"unknown key. {suggest(name, ['defaults', 'profiles', ASK_SLURM_EVERY])}")


def _mapping(name: str, node: YamlNode) -> dict[str, YamlNode]:
    if node.null:
        return {}
    if not isinstance(node.value, dict):
        raise node.error(name, "expected `key: value` pairs.")
    return node.value


def _shared_values(name: str, node: YamlNode) -> Flat:
    flat = flatten(_mapping(name, node))
    for key in _ONLY_IN_JOBS:
        if key in flat:
            raise flat[key].error(key, "belongs to one job. Move it to the job file.")
    return flat


def seconds_between_queries(otherwise: float) -> float:
    """Return how often a process that keeps watching may ask Slurm. The site's file can only make that rarer."""
    seconds = otherwise
    for file in config_files():
        node = document.read(file).get(ASK_SLURM_EVERY)
        if node is None:
            continue
        try:
            seconds = max(seconds, values.positive_duration(str(node.value)))
        except ValueError as error:
            raise node.error(ASK_SLURM_EVERY, f"{error}.") from None
    return seconds
