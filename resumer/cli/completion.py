"""`resumer completion`: print a completion script for a shell."""

from __future__ import annotations

import argparse
from argparse import Namespace

from resumer.cli.main import parser

_COMPLETION = """\
_resumer() {
  local word=${COMP_WORDS[COMP_CWORD]} choices
  if ((COMP_CWORD == 1)); then
    choices="%s"
  elif [[ $word == -* ]]; then
    case ${COMP_WORDS[1]} in
%s
    esac
  fi
  COMPREPLY=($(compgen -W "$choices" -- "$word"))
}
complete -o default -F _resumer resumer"""


def main(arguments: Namespace) -> None:
    # argparse has no public way to list what it was given.
    (commands,) = (
        action.choices for action in parser()._actions if isinstance(action, argparse._SubParsersAction)
    )
    cases = [
        f'      {name}) choices="{" ".join(flag for action in sub._actions for flag in action.option_strings)}" ;;'
        for name, sub in commands.items()
    ]
    if arguments.shell == "zsh":
        print("autoload -U +X bashcompinit && bashcompinit")
    print(_COMPLETION % (" ".join(commands), "\n".join(cases)))
