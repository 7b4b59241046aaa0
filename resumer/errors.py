"""Errors that reach users as a message. Each says what was found, what was expected and what to do."""

from __future__ import annotations


class ResumerError(Exception):
    """The run, or a check of it, failed. The message names the cause and what to do.

    Example:
        try:
            state = resumer.load("runs/gpt")
        except resumer.ResumerError as error:
            sys.exit(f"no weights: {error}")
    """

    exit_status = 1


class InputError(ResumerError):
    """A job file, an option or a call is wrong, and nothing was changed."""

    exit_status = 2


class Refused(ResumerError):
    """Going on would silently change or lose the run. A retry cannot help."""


class Superseded(Refused):
    """A later writer has taken the run's checkpoints over."""

    def __init__(
        self, text: str = "a later attempt has taken over this run, so this one ends without saving."
    ) -> None:
        super().__init__(text)


class Diverged(ResumerError):
    """The weights, or a watched value, have gone wrong. No checkpoint holds that."""


class Stopping(ResumerError):
    """A stop has come during a restore. Nothing is unsaved, so the attempt ends at once."""


class BadNode(ResumerError):
    """This node cannot do its part, though another may."""


class Damaged(ResumerError):
    """A stored file is not what was written. An I/O error is never reported as this."""


def explained(error: BaseException) -> BaseException:
    """Return the error, or one of resumer's if it is a known way for a script to clash with `resumer.start`."""
    if "initialize the default process group twice" in str(error):
        return InputError(
            "the script called init_process_group, but the process group exists already: resumer.start makes "
            "one if there is none.\nCall resumer.start after init_process_group, or remove that call."
        )
    return error
