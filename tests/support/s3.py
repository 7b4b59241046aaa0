"""A real S3 server on loopback."""

import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

from tests.support.project import wait_for

LOGIN_HOST = "10.77.0.254"
PROGRAM = shutil.which("minio", path=f"/var/tmp/resumer-minio/bin:{os.environ['PATH']}")


class Server:
    def __init__(self, folder, lab=None):
        """`lab` is the command that runs another on a lab's login host. The server then listens there."""
        self.folder = Path(folder)
        self.prefix = lab or []
        (self.folder / "bucket").mkdir(parents=True, exist_ok=True)
        with socket.socket() as holder:
            holder.bind(("127.0.0.1", 0))
            self.address = f"{LOGIN_HOST if lab else '127.0.0.1'}:{holder.getsockname()[1]}"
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
        env["PATH"] = os.environ["PATH"]
        command = [*self.prefix, PROGRAM, "server", "--quiet", "--address", self.address, self.folder]
        self.process = subprocess.Popen(
            command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True
        )
        wait_for(self._is_ready, "the S3 server")

    def _is_ready(self):
        host, _, port = self.address.partition(":")
        request = "GET /minio/health/cluster HTTP/1.0\r\nHost: localhost\r\n\r\n"
        ask = f"exec 3<>/dev/tcp/{host}/{port} && printf '{request}' >&3 && head -n 1 <&3"
        return b" 200 " in subprocess.run([*self.prefix, "bash", "-c", ask], capture_output=True).stdout

    def stop(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
