"""Copy a job's code into its run directory, so that later edits do not reach a job that waits.

Source, small configuration files and dotfiles are copied, with their modes. Data, ignored files and `.env` become links
to the originals, so `Path(__file__).parent / "data"` still works. Run directories and environments are left out.
"""

from __future__ import annotations

import filecmp
import os
import shutil
import stat
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import pathspec

from resumer.errors import InputError
from resumer.job import secrets, values
from resumer.job.spec import Job
from resumer.rundir import copies, loops
from resumer.rundir.layout import RunDir, drafted, token

MAX_FILES = 20_000
MAX_CONFIG_BYTES = 1024**2
DATA_FOLDER_ENTRIES = 1000

_NEVER = {".git", ".hg", "__pycache__", "node_modules", ".netrc"}

_Rules = list[tuple[Path, pathspec.GitIgnoreSpec]]


@dataclass
class _Plan:
    copies: dict[Path, int] = field(default_factory=dict)
    links: list[Path] = field(default_factory=list)
    dotfiles: set[Path] = field(default_factory=set)
    """Links that become copies. A folder of outputs with only a `.gitkeep` must stay a link, so they do not count."""


def root_of(job: Job) -> Path:
    if job.code.root:
        return job.code.root
    return Path(os.path.commonpath([job.workdir, job.own_script.parent])) if job.own_script else job.workdir


def take(job: Job, run: RunDir, keys: Collection[str]) -> Path | None:
    """Replace the run's snapshot. An earlier one is kept as the record of what ran: returns where."""
    root = root_of(job)
    plan = _plan(job)
    with drafted(run.code, "code") as fresh:
        _copy_folder(root, fresh)
        for path in [*plan.copies, *plan.links]:
            target = fresh / path.relative_to(root)
            _copy_folder(path.parent, target.parent)
            if (path in plan.copies or path in plan.dotfiles) and not _holds_secret(path, keys):
                shutil.copy2(path, target)
            else:
                target.symlink_to(path)
        aside = run.path / f"code-until-attempt-{run.last_attempt_number():03}-{token()}"
        return run.code.rename(aside) if run.code.exists() else None


def _copy_folder(original: Path, target: Path) -> None:
    """Make the folder and those above it, each open to no more users than its original."""
    if not target.exists():
        _copy_folder(original.parent, target.parent)
        target.mkdir(mode=stat.S_IMODE(original.stat().st_mode) | stat.S_IRWXU)


def relink(run: RunDir, old_root: Path, new_root: Path) -> None:
    """Point the snapshot's links into the new project, after that was copied or moved."""
    for link in copies.links_in(run.code):
        if link.readlink() == old_root / link.relative_to(run.code):
            link.unlink()
            link.symlink_to(new_root / link.relative_to(run.code))


def edited(job: Job, run: RunDir, job_file: Path) -> list[str]:
    """Return the snapshot's files whose originals have changed since. The job file itself is always read anew."""
    root = root_of(job)
    suffixes = copies.SOURCE | (set() if run.older_ways().reads_project_configs else copies.CONFIG)
    shared = copies.SharedWrites(run)
    found = []
    has_edit = job.is_ported and loops.read(run.path) is None
    for copy in copies.files_in(run.code):
        relative = str(copy.relative_to(run.code))
        original = root / relative
        if copy.suffix not in suffixes or original == job_file or not copies.in_use(run.code, relative):
            continue
        if copy.suffix in copies.CONFIG and shared.has_outdated(copy, os.path.realpath(original)):
            continue
        if has_edit and os.path.isfile(original) and original.stat().st_mtime <= copy.stat().st_mtime:
            continue  # An earlier release has written its edit into the copy, so only the time can tell.
        if not os.path.isfile(original) or not filecmp.cmp(copy, original):
            found.append(relative)
    return sorted(found)


def _holds_secret(path: Path, keys: Collection[str]) -> bool:
    """Return whether a file, such as the job's, must stay uncopied for a key in it. Source is always copied."""
    if not keys or path.suffix in copies.SOURCE:
        return False
    content = path.read_bytes().replace(b"\0", b"")
    return any(os.fsencode(key) in content for key in keys)


def _plan(job: Job) -> _Plan:
    root = root_of(job)
    plan = _Plan()
    if job.own_script and not job.own_script.is_relative_to(root):
        raise InputError(f"the script {job.own_script} is outside code.root, {root}. Widen code.root.")
    rules: _Rules = [(root, pathspec.GitIgnoreSpec.from_lines(job.code.exclude))]
    repository = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    for folder in reversed([parent for parent in root.parents if parent.is_relative_to(repository)]):
        # If the repository ignores the whole root, the root is not part of it.
        rules += [rule for rule in _rules_in(folder) if not _ignored(root, True, [rule])]
    _walk(root, rules, job, plan)
    if job.own_script and job.own_script not in plan.copies:
        plan.links = [link for link in plan.links if not job.own_script.is_relative_to(link)]
        _walk(job.own_script.parent, [], job, plan)
        plan.copies[job.own_script] = job.own_script.stat().st_size
        plan.links = [link for link in dict.fromkeys(plan.links) if link not in plan.copies]
    if sum(plan.copies.values()) > job.code.max_size:
        raise _too_large(job, plan)
    return plan


def _rules_in(folder: Path) -> _Rules:
    file = folder / ".gitignore"
    if not os.path.isfile(file):
        return []
    return [(folder, pathspec.GitIgnoreSpec.from_lines(file.read_text(errors="replace").splitlines()))]


def _ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    slash = "/" if is_folder else ""
    verdicts = (spec.check_file(f"{path.relative_to(base)}{slash}").include for base, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _walk(folder: Path, rules: _Rules, job: Job, plan: _Plan) -> None:
    rules = rules + _rules_in(folder)
    for path in sorted(folder.iterdir()):
        if path.name in _NEVER or path == job.run_dir:
            continue
        if not os.path.isdir(path):
            _copy_or_link(path, rules, plan)
        elif not _is_not_code(path):
            _walk_or_link(path, rules, job, plan)
        if len(plan.copies) > MAX_FILES:
            raise _too_large(job, plan)


def _copy_or_link(path: Path, rules: _Rules, plan: _Plan) -> None:
    is_dotfile = path.name.startswith(".")
    holds_keys = is_dotfile and secrets.is_secret_file(path.name)
    if os.path.isfile(path) and not holds_keys and not _ignored(path, False, rules):
        size = path.stat().st_size
        is_small = size <= MAX_CONFIG_BYTES
        if path.suffix in copies.SOURCE or (path.suffix in copies.CONFIG and is_small):
            plan.copies[path] = size
            return
        if is_dotfile and not path.suffix and is_small and os.access(path, os.R_OK):
            plan.dotfiles.add(path)
    plan.links.append(path)


def _walk_or_link(folder: Path, rules: _Rules, job: Job, plan: _Plan) -> None:
    copied = len(plan.copies)
    links = len(plan.links)
    if not (folder.is_symlink() or _ignored(folder, True, rules) or _looks_like_data(folder)):
        _walk(folder, rules, job, plan)
    if len(plan.copies) == copied:
        plan.links[links:] = [] if job.run_dir.is_relative_to(folder) else [folder]


def _is_not_code(folder: Path) -> bool:
    marks = ("run.json", "pyvenv.cfg", "conda-meta")
    return folder.name.startswith(".") or any(os.path.exists(folder / mark) for mark in marks)


def _looks_like_data(folder: Path) -> bool:
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry, _ in zip(entries, range(DATA_FOLDER_ENTRIES), strict=False)]
    except PermissionError:
        return True
    return len(names) == DATA_FOLDER_ENTRIES and not any(name.endswith(".py") for name in names)


def _too_large(job: Job, plan: _Plan) -> InputError:
    root = root_of(job)
    sizes: Counter[str] = Counter()
    for path, size in plan.copies.items():
        sizes[path.relative_to(root).parts[0]] += size
    largest = ", ".join(name for name, _ in sizes.most_common(3))
    return InputError(
        f"the code in {root} is more than {values.show_size(job.code.max_size)} or {MAX_FILES} files. "
        f"The largest parts are: {largest}.\n"
        "List what is not code in code.exclude, raise code.max_size, or set `code.snapshot: false`."
    )
