"""Try a job or a cluster out: `resumer verify` and `doctor`."""

from __future__ import annotations

import textwrap
from argparse import Namespace
from pathlib import Path

from resumer.cli.output import aside, print_json, say
from resumer.control import doctor as doctoring
from resumer.control import verify as verifying
from resumer.control.find import find_run
from resumer.control.status import status_of
from resumer.errors import ResumerError
from resumer.job.load import load
from resumer.schedulers.slurm import cluster, commands

_HEADLINES = {
    "resume_differs": "The resume differs.",
    "not_deterministic": "This job is not deterministic even uninterrupted.",
}

_HOW = {"crashed": "killed", "preempted": "stopped", "paused": "stopped and resized"}


def verify_command(arguments: Namespace) -> int:
    """Check that a job resumes exactly."""
    file = load(Path(arguments.job), arguments.set)
    verdict = verifying.verify(file, arguments.steps, local=arguments.local, tell=aside)
    identical = verdict.result == "identical"
    if arguments.json:
        print_json({"identical": identical, **vars(verdict)})
        return int(not identical)
    if found := verdict.difference:
        say(f"{_HEADLINES[verdict.result]} It first does at step {found.step}, on rank {found.rank}.")
        say(f"  stage  {found.stage}: {found.name}")
        if found.size is not None:
            say(f"  size   {found.size:.3g}")
        say(f"  cause  {found.cause}\n  fix    {found.fix}")
    elif not identical:
        say(f"These {verdict.steps} steps gave the same bits, but a longer run may not.")
    else:
        how = ", ".join(
            f"{_HOW.get(str(i['reason']), i['reason'])} at step {i['step']}" for i in verdict.interruptions
        )
        say(f"identical: {verdict.steps} steps on {verdict.world_size} ranks; {how}.")
    for text in verdict.unrestored:
        say(f"not restored: {text}")
    if timing := verdict.step_seconds:
        say(
            f"a step takes {timing.deterministic * 1000:.3g} ms with deterministic kernels, "
            f"and {timing.otherwise * 1000:.3g} ms without."
        )
    for note in verdict.notes:
        say(f"note: {note}")
    return int(not identical)


def doctor_command(arguments: Namespace) -> int:
    """Examine the cluster."""
    if not commands.installed():
        raise ResumerError(
            "there is no Slurm here, so there is no cluster to examine. `resumer submit` runs locally."
        )
    site = cluster.read()
    run = find_run(arguments.run) if arguments.run else None
    sections = {
        "cluster": doctoring.of_cluster(site),
        "partitions": [doctoring.of_partition(site, partition) for partition in site.partitions],
        "qos": [doctoring.of_preemption(site, qos) for qos in site.preemptible_qos],
        "storage": doctoring.of_storage(run.path if run else Path.cwd() / "runs"),
        "run": doctoring.of_run(site, status_of(run)) if run else [],
        "mirror": doctoring.of_mirror(run) if run else [],
        "probe": doctoring.probe(site, arguments.set, aside) if arguments.probe else [],
    }
    if arguments.json:
        seconds = {partition.name: site.seconds_to_save(partition) for partition in site.partitions}
        print_json({"slurm_version": site.version, "seconds_to_save": seconds, **sections})
    else:
        say(f"Slurm {site.version}")
        for title, findings in sections.items():
            lines = [
                f"{'ok' if finding.ok else '!!'}  {finding.name}: {finding.detail}" for finding in findings
            ]
            wrapped = (
                textwrap.fill(line, 100, initial_indent="  ", subsequent_indent=" " * 6) for line in lines
            )
            if lines:
                say("\n".join(["", title.capitalize().replace("Qos", "QOS"), *wrapped]))
    # A short grace time is advice. Only what was measured can fail.
    renaming = [finding for finding in sections["storage"] if finding.name == doctoring.RENAME]
    return int(not all(finding.ok for finding in [*renaming, *sections["run"], *sections["probe"]]))
