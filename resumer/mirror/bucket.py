"""The few calls that a mirror needs of its storage. This is the one place that uses obstore."""

from __future__ import annotations

import configparser
import contextlib
import os
import stat
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from resumer.errors import InputError, ResumerError
from resumer.job import secrets

_RETRIES: Any = {"max_retries": 3, "retry_timeout": timedelta(seconds=60)}
_TIMEOUT = timedelta(seconds=120)


class Unreachable(ResumerError):
    """The storage is down, full or forbidden."""


def is_url(text: object) -> bool:
    return str(text).startswith(("s3://", "gs://", "az://"))


class Bucket:
    """Any thread may use it. Every call may raise Unreachable."""

    def __init__(self, url: str, job_env: Mapping[str, str] | None = None) -> None:
        """The job's own `AWS_*` variables win over those of this process."""
        env = {
            **os.environ,
            **{name: text for name, text in (job_env or {}).items() if text != secrets.HIDDEN},
        }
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
                config = _s3_config(env) if url.startswith("s3://") else {}
                is_plain = config.get("aws_endpoint", "").startswith("http://")
                options: Any = {"allow_http": is_plain, "timeout": _TIMEOUT}
                self._store = store.from_url(url, client_options=options, retry_config=_RETRIES, **config)
            else:
                self._store = store.LocalStore(url, mkdir=True)

    def names(self, folder: str) -> list[str]:
        with self._asking():
            paths = [each["path"] for page in self._store.list(folder) for each in page]
        return sorted(path.removeprefix(f"{folder}/") for path in paths)

    def get(self, key: str) -> memoryview:
        with self._asking():
            return memoryview(self._store.get(key).bytes())

    def put(self, key: str, data: bytes) -> None:
        with self._asking():
            self._store.put(key, data, use_multipart=False)

    def create(self, key: str, data: bytes) -> bool:
        """Whether the object now has this content. A request that was retried may have met its own first try."""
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
            reason = secrets.hide(str(error), os.environ).partition("\n")[0][:300]
            if "builder error" in reason:
                reason += ". This machine may lack root certificates: install them, or set SSL_CERT_FILE."
            raise Unreachable(f"the mirror {self.url} cannot be used: {reason}") from None


def _s3_config(env: Mapping[str, str]) -> dict[str, Any]:
    """From AWS's variables, and else from its files, which obstore does not read."""
    name = env.get("AWS_PROFILE", "default")
    paths = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
    parser = configparser.RawConfigParser(strict=False)
    with contextlib.suppress(configparser.Error):
        parser.read(os.path.expanduser(env.get(variable, path)) for variable, path in paths.items())
    found: dict[str, str] = {}
    for section in (each for each in (f"profile {name}", name) if each in parser):
        found |= {key.removeprefix("aws_"): value for key, value in parser[section].items()}
    if "AWS_ACCESS_KEY_ID" in env:
        found.pop("session_token", None)
    found |= {key[4:].lower(): value for key, value in env.items() if key.startswith("AWS_")}
    if "endpoint_url" in found:
        found["endpoint"] = found["endpoint_url"]
    known = ("access_key_id", "secret_access_key", "session_token", "region", "endpoint")
    return {f"aws_{key}": found[key] for key in known if key in found}
