"""A real S3 server on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import urllib.request
from pathlib import Path

from tests.support.project import wait_for

PROGRAM = shutil.which("minio", path=f"/var/tmp/resumer-minio/bin:{os.environ['PATH']}")


class Server:
    def __init__(self, folder):
        self.folder = Path(folder)
        (self.folder / "bucket").mkdir(parents=True)
        with socket.socket() as holder:
            holder.bind(("127.0.0.1", 0))
            self.address = f"127.0.0.1:{holder.getsockname()[1]}"
        self.env = {
            "AWS_ENDPOINT_URL": f"http://{self.address}",
            "AWS_ACCESS_KEY_ID": "resumer-tests",
            "AWS_SECRET_ACCESS_KEY": "not-for-any-record",
            "AWS_REGION": "us-east-1",
        }
        self.start()

    def start(self):
        env = {
            "MINIO_ROOT_USER": self.env["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.env["AWS_SECRET_ACCESS_KEY"],
        }
        env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(self.folder.parent)}
        command = [PROGRAM, "server", "--quiet", "--address", self.address, self.folder]
        self.process = subprocess.Popen(
            command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        wait_for(self._is_ready, "the S3 server")

    def _is_ready(self):
        with contextlib.suppress(OSError):
            return (
                urllib.request.urlopen(f"http://{self.address}/minio/health/cluster", timeout=5).status == 200
            )

    def stop(self):
        self.process.kill()
        self.process.wait()
