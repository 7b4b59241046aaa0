"""`resumer doctor`: examine the cluster."""

from __future__ import annotations

import textwrap
from argparse import Namespace
from pathlib import Path

from resumer.cli.output import aside, print_json, say
from resumer.control import doctor as doctoring
from resumer.control.find import find_run
from resumer.control.status import status_of
from resumer.errors import ResumerError
from resumer.schedulers.slurm import cluster, commands


def main(arguments: Namespace) -> int:
    if not commands.installed():
        raise ResumerError(
            "there is no Slurm here, so there is no cluster to examine. `resumer submit` runs locally."
        )
    site, run = cluster.read(), find_run(arguments.run) if arguments.run else None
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
            lines = [f"{'ok' if each.ok else '!!'}  {each.name}: {each.detail}" for each in findings]
            wrapped = (
                textwrap.fill(line, 100, initial_indent="  ", subsequent_indent=" " * 6) for line in lines
            )
            if lines:
                say("\n".join(["", title.capitalize().replace("Qos", "QOS"), *wrapped]))
    # A short grace time is advice. Only what was measured can fail.
    renaming = [each for each in sections["storage"] if each.name == doctoring.RENAME]
    return int(not all(each.ok for each in [*renaming, *sections["run"], *sections["probe"]]))
