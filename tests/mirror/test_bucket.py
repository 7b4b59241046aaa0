"""S3's settings and refusals, against a server on loopback that notes each request."""

import hashlib
import http.server
import json
import os
import re
import threading
import time
from datetime import datetime, timedelta, timezone

import pytest

from resumer.job.spec import Job
from resumer.mirror import aws_settings
from resumer.mirror.bucket import Bucket, Unreachable
from resumer.mirror.sender import Sender

KEYS = "aws_access_key_id = of-profile\naws_secret_access_key = made-up\n"
NOWHERE = "http://127.0.0.1:1"
ROLE = """<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>of-role</AccessKeyId>
<SecretAccessKey>made-up</SecretAccessKey><SessionToken>made-up</SessionToken>
<Expiration>2999-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"""


class Handler(http.server.BaseHTTPRequestHandler):
    def reply(self, status, body=""):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(status)
        self.send_header("ETag", '"1"')
        self.end_headers()
        self.wfile.write(body.encode())

    def do_PUT(self):
        self.server.signers.append(re.search(r"=(.*?)/\d+/(.*?)/", self.headers["Authorization"]).groups())
        self.reply(self.server.statuses.pop() if self.server.statuses else 200)

    def do_POST(self):
        self.reply(200, ROLE)

    def do_GET(self):
        keys = {"accessKeyId": "of-sso", "secretAccessKey": "made-up", "sessionToken": "made-up"}
        body = json.dumps({"roleCredentials": {**keys, "expiration": int(time.time() + 3600) * 1000}})
        self.reply(200, body)

    def log_message(self, *_):
        pass


@pytest.fixture
def aws(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HOME", str(tmp_path))
    # If an endpoint is ever dropped, the request still stays on this machine.
    monkeypatch.setenv("HTTPS_PROXY", NOWHERE)
    monkeypatch.setenv("https_proxy", NOWHERE)
    aws_settings.forget()
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.signers, server.statuses = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.config = tmp_path / ".aws/config"
        server.config.parent.mkdir()
        server.config.write_text(f"[default]\nendpoint_url = {server.url}\n{KEYS}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_the_endpoint_of_a_services_section_is_used(aws):
    services = f"[services lab]\ns3 =\n  endpoint_url = {aws.url}\n"
    aws.config.write_text(f"[default]\nservices = lab\nregion = lab-1\n{KEYS}{services}")
    Bucket("s3://bucket/run").put("a", b"")
    assert aws.signers == [("of-profile", "lab-1")]


def test_the_jobs_variables_are_expanded_and_outrank_those_of_the_process(aws, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", NOWHERE)
    monkeypatch.setenv("LAB", aws.url)
    env = {"AWS_ENDPOINT_URL_S3": "$LAB", "AWS_DEFAULT_REGION": "lab-2", "OTHER": "$UNSET"}
    Bucket("s3://bucket/run", env).put("a", b"")
    assert aws.signers == [("of-profile", "lab-2")]
    with pytest.raises(Unreachable, match=r"AWS_ENDPOINT_URL_S3 uses \$UNSET"):
        Bucket("s3://bucket/run", {"AWS_ENDPOINT_URL_S3": "$UNSET"})


def test_a_role_is_assumed(aws):
    role = "[profile role]\nrole_arn = arn:aws:iam::123456789012:role/train\nsource_profile = default\n"
    aws.config.write_text(f"[default]\n{KEYS}{role}")
    Bucket("s3://bucket/run", {"AWS_PROFILE": "role", "AWS_ENDPOINT_URL": aws.url}).put("a", b"")
    assert aws.signers == [("of-role", "us-east-1")]


def test_a_single_sign_on_gives_credentials(aws):
    session = f"[sso-session lab]\nsso_region = us-east-1\nsso_start_url = {aws.url}\n"
    aws.config.write_text(f"[default]\nsso_session = lab\nsso_account_id = 1\nsso_role_name = r\n{session}")
    env = {"AWS_ENDPOINT_URL": aws.url}
    with pytest.raises(Unreachable, match="SSO"):
        Bucket("s3://bucket/run", env)
    cache = aws.config.parent / "sso/cache" / f"{hashlib.sha1(b'lab').hexdigest()}.json"
    cache.parent.mkdir(parents=True)
    cache.write_text(json.dumps({"accessToken": "made-up", "expiresAt": "2999-01-01T00:00:00Z"}))
    Bucket("s3://bucket/run", env).put("a", b"")
    assert aws.signers == [("of-sso", "us-east-1")]


def test_the_credentials_of_a_program_are_renewed_before_they_expire(aws, tmp_path, monkeypatch):
    def issue(key):
        expiry = (datetime.now(timezone.utc) + timedelta(seconds=100)).isoformat()
        answer = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "made-up", "Expiration": expiry}
        (tmp_path / "answer").write_text(json.dumps(answer))

    aws.config.write_text(f"[default]\nendpoint_url = {aws.url}\ncredential_process = cat {tmp_path}/answer")
    issue("first")
    bucket = Bucket("s3://bucket/run")
    issue("second")
    bucket.put("a", b"")
    later = time.time() + 90
    monkeypatch.setattr(time, "time", lambda: later)
    bucket.put("a", b"")
    assert [key for key, _ in aws.signers] == ["first", "second"]


def test_a_busy_server_is_given_time(aws):
    bucket, began = Bucket("s3://bucket/run"), time.monotonic()
    aws.statuses += [503, 503]
    bucket.put("a", b"")
    assert len(aws.signers) == 3 and time.monotonic() - began >= 1


def test_each_refusal_doubles_the_pause_up_to_ten_minutes(site):
    site.mirror.touch()
    sender = Sender(Job(mirror=str(site.mirror)), site.submit())
    for least in (10, 20, 40, 80, 160, 320, 400, 400):
        assert not sender.send()
        assert least <= sender.pause_after_failure() <= 1.5 * least
    site.mirror.unlink()
    assert sender.send() and sender.pause_after_failure() == 0
