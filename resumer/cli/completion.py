"""`resumer completion`: print a completion script for a shell."""

from __future__ import annotations

from argparse import Namespace

import shtab

from resumer.cli.main import parser


def main(arguments: Namespace) -> None:
    script = shtab.complete(parser(), arguments.shell)
    # Most arguments are paths, and bash completes those only if it is told to fall back on them.
    print(script + ("\ncompopt -o default resumer" if arguments.shell == "bash" else ""))
