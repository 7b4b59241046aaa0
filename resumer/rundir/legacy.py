"""What the run directories of earlier releases need: the ways that their runs keep, and their records' migration.

`resumer.training.legacy` does the same for their checkpoints.
"""

from __future__ import annotations

import ast
import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from resumer.rundir import files
from resumer.rundir.findings import Found
from resumer.rundir.records import Identity


@dataclass(frozen=True)
class OlderWays:
    """How a run differs from a new one, since a change might decide its bits. All are false in a new run."""

    placeholders_are_text: bool
    """`<run_dir>` and `<name>` are not filled in."""
    env_is_text: bool
    """A `$` in `env` is not expanded."""
    container_is_text: bool
    """A `$` in `container` is not expanded."""
    reads_project_configs: bool
    """It reads the project's own configuration files, and not their copies."""
    shares_slurm_variables: bool
    """The ranks have their supervisor's Slurm variables."""
    always_joins_group: bool
    """There is a process group even if the script makes none."""
    lacks_kernel_variables: bool
    """The variables of `patches/before_script.py` are not set, so NCCL may use NVLS."""
    has_strict_kernels: bool
    """All kernels are strictly deterministic until one refuses."""
    lacks_journal: bool
    """None of the script's files is hidden or rolled back."""

    @classmethod
    def of(cls, identity: Identity) -> OlderWays:
        return cls(
            placeholders_are_text=not identity.placeholders,
            env_is_text=identity.format == 1,
            container_is_text=identity.older_launch,
            reads_project_configs=identity.format == 1,
            shares_slurm_variables=identity.older_launch,
            always_joins_group=identity.older_launch,
            lacks_kernel_variables=identity.older_launch,
            has_strict_kernels=identity.older_launch,
            lacks_journal=not identity.file_view,
        )


def run_path_in(job_file: Path) -> str | None:
    """Read the run's path from its job.yaml, since the first release's submissions lack it.

    Ranks and `status` do not import a YAML parser.
    """
    line = re.search(r"^run_dir: (.*)", files.tail(job_file, 1024**2), re.MULTILINE)
    with contextlib.suppress(ValueError, SyntaxError):
        return line and (str(ast.literal_eval(line[1])) if line[1].startswith('"') else line[1])
    return None


def migrated(record: Any, attempt: object) -> Any:
    """Bring a manifest or progress record of this attempt up to date."""
    if not isinstance(record, dict):
        return record
    if "findings" not in record:  # Up to format 2 they had three lists of sentences.
        kinds = {"inexact": Found.DIFFERS, "unrestored": Found.UNRESTORED, "changes": Found.CHANGED}
        lists = ((kind, record[key]) for key, kind in kinds.items() if isinstance(record.get(key), list))
        listed = [{"kind": kind.value, "text": text} for kind, texts in lists for text in texts]
        record = {**record, "findings": listed}
    # With no counts, each earlier attempt may have ended in a resume, and one proof is known at most.
    if "resumes" not in record and isinstance(attempt, int) and _lists(record, Found.RESUMED):
        record = {
            **record,
            "resumes": max(1, attempt - 1),
            "proved_resumes": int(_lists(record, Found.PROVED)),
        }
    return record


def _lists(record: dict[str, Any], kind: Found) -> bool:
    listed = record["findings"]
    return isinstance(listed, list) and {"kind": kind.value, "text": "", "name": ""} in listed
