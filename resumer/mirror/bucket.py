"""The few calls that a mirror needs of its storage. This is the one place that uses obstore."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import threading
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

from resumer.errors import InputError, ResumerError
from resumer.job import placeholders, secrets
from resumer.mirror import aws_settings

_BACKOFF = {"init_backoff": timedelta(seconds=0.5), "base": 3}
_TIMEOUT = timedelta(seconds=120)
_ENVIRONMENT = threading.Lock()


class Unreachable(ResumerError):
    """The storage is down, full or forbidden."""


def is_url(text: object) -> bool:
    return str(text).startswith(("s3://", "gs://", "az://"))


class Bucket:
    """A mirror's storage. Any thread may use it. Every call may raise Unreachable."""

    def __init__(self, url: str, job_env: Mapping[str, str] | None = None, *, retries: int = 5) -> None:
        """Connect. The job's own `AWS_*` variables win over those of this process. Five retries take about 10 s."""
        try:
            from obstore import exceptions, store
        except ImportError:
            raise InputError(
                "a mirror needs obstore, and Python 3.11 or later: pip install 'resumer[s3]'"
            ) from None
        self.url = url
        self._errors = exceptions
        self._store: Any
        with self._asking():
            if is_url(url):
                config: dict[str, Any] = {
                    "client_options": {"timeout": _TIMEOUT},
                    "retry_config": {
                        "max_retries": retries,
                        "retry_timeout": timedelta(seconds=60),
                        "backoff": _BACKOFF,
                    },
                }
                if url.startswith("s3://"):
                    _add_s3_settings(config, _aws_variables(job_env or {}))
                with _own_endpoint(config.get("aws_endpoint")):
                    self._store = store.from_url(url, **config)
            else:
                self._store = store.LocalStore(url, mkdir=True)

    def names(self, folder: str) -> list[str]:
        with self._asking():
            paths = [listed["path"] for page in self._store.list(folder) for listed in page]
        return sorted(path.removeprefix(f"{folder}/") for path in paths)

    def get(self, key: str) -> memoryview:
        with self._asking():
            return memoryview(self._store.get(key).bytes())

    def put(self, key: str, data: bytes) -> None:
        with self._asking():
            self._store.put(key, data, use_multipart=False)

    def create(self, key: str, data: bytes) -> bool:
        """Make an object unless it exists, and return whether it has this content.

        A retry may meet its own first try.
        """
        with (
            self._asking(),
            contextlib.suppress(self._errors.AlreadyExistsError, self._errors.PreconditionError),
        ):
            self._store.put(key, data, mode="create", use_multipart=False)
            return True
        return self.get(key) == data

    def delete(self, key: str) -> None:
        with self._asking(), contextlib.suppress(FileNotFoundError):
            self._store.delete(key)

    def restrict(self, allowed: int) -> None:
        """Take all other mode bits from a mirror that is a folder. In object storage, the bucket's policy decides."""
        if is_url(self.url):
            return
        with self._asking():
            for name in ("owners", "chunks", "commits"):
                folder = Path(self.url, name)
                folder.mkdir(exist_ok=True)
                mode = stat.S_IMODE(folder.stat().st_mode)
                if mode & 0o077 & ~allowed:
                    folder.chmod(mode & (allowed | 0o7700))

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except (self._errors.BaseError, OSError, NotImplementedError, ValueError) as error:
            aws_settings.forget()
            reason = secrets.hide(str(error), os.environ).partition("\n")[0][:300]
            if "builder error" in reason:
                reason += ". This machine may lack root certificates: install them, or set SSL_CERT_FILE."
            raise Unreachable(f"the mirror {self.url} cannot be used: {reason}") from None


def _aws_variables(job_env: Mapping[str, str]) -> dict[str, str]:
    """Return this process's variables, with the job's `AWS_*` filled in and on top."""
    env = dict(os.environ)
    for name, text in secrets.without_hidden(job_env).items():
        try:
            env[name] = placeholders.expand_variables(text, env)
        except placeholders.UnsetVariable as unset:
            if name.startswith("AWS_"):
                raise ValueError(f"env.{name} uses ${unset}, which is not set here.") from None
    return {**os.environ, **{name: text for name, text in env.items() if name.startswith("AWS_")}}


def _add_s3_settings(config: dict[str, Any], env: Mapping[str, str]) -> None:
    settings = aws_settings.get(env)
    config["aws_endpoint"] = settings["endpoint"]
    config["aws_region"] = settings["region"]
    config["credential_provider"] = functools.partial(_credentials, env)
    config["client_options"]["allow_http"] = settings["endpoint"].startswith("http://")
    if settings["certificates"]:
        config["client_options"]["root_certificate"] = settings["certificates"]


@contextlib.contextmanager
def _own_endpoint(endpoint: str | None) -> Iterator[None]:
    """Show obstore this endpoint in place of the process's variable, which outranks all of its arguments."""
    inherited = os.environ.get("AWS_ENDPOINT_URL_S3")
    with _ENVIRONMENT, contextlib.ExitStack() as undo:
        if endpoint and inherited is not None:
            os.putenv("AWS_ENDPOINT_URL_S3", endpoint)  # `os.environ` stays as it is, for other threads.
            undo.callback(os.putenv, "AWS_ENDPOINT_URL_S3", inherited)
        yield


def _credentials(env: Mapping[str, str]) -> Any:
    """Give obstore the keys for one request. They expire at once, so that it asks again for the next."""
    keys = aws_settings.get(env)["keys"]
    if not keys:
        raise OSError("no AWS credentials were found. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and its secret.")
    return {**keys, "expires_at": datetime.now(timezone.utc)}
