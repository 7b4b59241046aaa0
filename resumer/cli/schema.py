"""`resumer schema`: print the JSON Schema of job files."""

from __future__ import annotations

from argparse import Namespace

from resumer.cli.output import print_json


def main(arguments: Namespace) -> None:
    from resumer.job.schema import schema

    print_json(schema())
