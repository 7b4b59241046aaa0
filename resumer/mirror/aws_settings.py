"""Have botocore find the endpoint, the region and the credentials for S3, as any AWS tool would.

botocore reads only its process's variables, and a job has its own. So it runs in a child, as this file.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

RENEW_SECONDS = 300
_TIMEOUT_SECONDS = 120

_lock = threading.Lock()
_known: dict[str, dict[str, Any]] = {}


def get(env: Mapping[str, str]) -> dict[str, Any]:
    """Return the settings under these variables, with credentials that still hold. Raises OSError."""
    key = json.dumps(sorted(item for item in env.items() if item[0].startswith("AWS_")))
    with _lock:
        if key not in _known or _known[key]["until"] <= time.time():
            _known[key] = _ask_child(env)
        return _known[key]


def forget() -> None:
    """Have the next `get` look again. After a refusal, the user may have logged in anew."""
    with _lock:
        _known.clear()


def _ask_child(env: Mapping[str, str]) -> dict[str, Any]:
    command = [sys.executable, "-P", __file__]
    try:
        child = subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"AWS's credentials did not come within {_TIMEOUT_SECONDS} s.") from None
    if child.returncode:
        raise OSError(child.stderr.strip().rpartition("\n")[2])
    return dict(json.loads(child.stdout))


def _resolve() -> dict[str, Any]:
    import botocore.session

    session = botocore.session.Session()
    profile = session.get_scoped_config()
    # botocore passes over the spellings of other tools, and would have the keys sent to AWS.
    other_spelling = (
        os.environ.get("AWS_ENDPOINT") or profile.get("aws_endpoint_url") or profile.get("endpoint")
    )
    if other_spelling:
        os.environ.setdefault("AWS_ENDPOINT_URL", other_spelling)
    region = os.environ.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1"
    client = session.create_client("s3", region_name=region)
    credentials = session.get_credentials()
    keys = credentials.get_frozen_credentials() if credentials else None
    lasts = RENEW_SECONDS  # At most half of the time that the credentials have left
    while lasts and hasattr(credentials, "refresh_needed") and credentials.refresh_needed(2 * lasts):
        lasts //= 2
    bundle = (
        session.get_config_variable("ca_bundle") if client.meta.endpoint_url.startswith("https:") else None
    )
    return {
        "endpoint": client.meta.endpoint_url,
        "region": region,
        "certificates": bundle and Path(bundle).expanduser().read_text(),
        "keys": keys
        and {"access_key_id": keys.access_key, "secret_access_key": keys.secret_key, "token": keys.token},
        "until": time.time() + lasts,
    }


if __name__ == "__main__":
    try:
        print(json.dumps(_resolve()))
    except ImportError:
        sys.exit("S3 needs botocore: pip install 'resumer[s3]'")
    except Exception as error:
        sys.exit(" ".join(str(error).split()))
