"""`resumer resume`: continue a paused or failed run."""

from __future__ import annotations

from argparse import Namespace

from resumer.cli.submit import follow_up


def main(arguments: Namespace) -> int:
    from resumer.control import submit as submitting
    from resumer.control.find import find_runs

    runs = find_runs(arguments.run)
    return follow_up(
        submitting.resume(runs, local=arguments.local, overrides=arguments.set), runs, arguments.wait
    )
