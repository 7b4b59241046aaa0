"""Errors that reach users as a message. Each says what was found, what was expected and what to do."""


class ResumerError(Exception):
    """The run, or a check of it, failed."""

    exit_status = 1


class InputError(ResumerError):
    """A job file, an option or a call is wrong, and nothing was changed."""

    exit_status = 2


class Refused(ResumerError):
    """Going on would silently change or lose the run. A retry cannot help."""


class Damaged(ResumerError):
    """A stored file is not what was written. An I/O error is never reported as this."""
