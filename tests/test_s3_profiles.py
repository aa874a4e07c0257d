"""Where the keys for S3 come from. Every endpoint is a mock on the loopback interface."""

import datetime as dt
import http.server
import json
import re
import sys
import threading
from pathlib import Path
from urllib.parse import parse_qs

import pytest
from s3_mock import Bucket, element

pytestmark = pytest.mark.usefixtures("thence")

QUERY = "sql", "FROM 's3://data/a.csv'"
BASE = "[profile base]\naws_access_key_id = base\naws_secret_access_key = hunter2\n"
ROLE = "role_arn = arn:aws:iam::123456789012:role/reader\n"


def signer(headers):
    """Returns the key id and the region with which a request was signed, if it was."""
    found = re.search(r"Credential=(\w+)/\d+/([\w-]+)/", headers.get("Authorization", ""))
    return found and found.groups()


class TokenService(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.server.requests.append((signer(self.headers), form["RoleArn"][0]))
        keys = {
            "AccessKeyId": "role",
            "SecretAccessKey": "secret",
            "SessionToken": "token",
            "Expiration": "2200-01-01T00:00:00Z",
        }
        keys = element("Credentials", "".join(element(*pair) for pair in keys.items()))
        body = element("AssumeRoleResponse", element("AssumeRoleResult", keys)).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def tokens():
    with http.server.HTTPServer(("127.0.0.1", 0), TokenService) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def bucket(tokens):
    """A bucket with one file, and no keys or region in the environment."""
    with Bucket() as bucket:
        bucket.objects["a.csv"] = b"n\n1\n"
        for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION":
            del bucket.settings[name]
        bucket.settings |= {
            "AWS_PROFILE": "work",
            "HTTPS_PROXY": f"http://127.0.0.1:{tokens.server_port}",
            "AWS_CONFIG_FILE": "config",
            "AWS_SHARED_CREDENTIALS_FILE": "credentials",
            "AWS_ENDPOINT_URL_STS": f"http://127.0.0.1:{tokens.server_port}",
        }
        yield bucket


def signers(bucket, profile):
    Path("config").write_text(f"{BASE}[profile work]\n{profile}")
    assert bucket.run(*QUERY).stdout == "n\n1\n"
    return {signer(headers) for headers in bucket.requests}


def test_a_profile_gives_keys_a_region_and_an_endpoint(bucket):
    endpoint = bucket.settings.pop("AWS_ENDPOINT_URL")
    Path("credentials").write_text("[work]\naws_access_key_id = work\naws_secret_access_key = x\n")
    profile = f"region = eu-west-2\nendpoint_url = {endpoint}\n"
    assert signers(bucket, profile) == {("work", "eu-west-2")}


def test_the_environment_comes_before_the_profile(bucket):
    bucket.settings |= {"AWS_ACCESS_KEY_ID": "env", "AWS_SECRET_ACCESS_KEY": "x"}
    bucket.settings["AWS_DEFAULT_REGION"] = "us-west-1"
    profile = "region = eu-west-2\ncredential_process = false\naws_session_token = stale\n"
    assert signers(bucket, profile) == {("env", "us-west-1")}
    assert not any("x-amz-security-token" in headers for headers in bucket.requests)


def test_with_no_keys_and_no_machine_role_requests_are_anonymous(bucket):
    assert signers(bucket, "region = eu-west-2\n") == {None}


def test_a_role_is_assumed_once(bucket, tokens):
    assert signers(bucket, f"{ROLE}source_profile = base\n") == {("role", "us-east-1")}
    assert {headers["x-amz-security-token"] for headers in bucket.requests} == {"token"}
    assert tokens.requests == [(("base", "us-east-1"), ROLE.split()[-1])]


@pytest.mark.parametrize(("seconds", "is_renewed"), [(3_600, False), (30, True)])
def test_a_process_is_asked_again_only_when_its_keys_run_out(bucket, seconds, is_renewed):
    expiry = dt.datetime.now(dt.timezone.utc) + dt.timedelta(seconds=seconds)
    keys = {"Version": 1, "AccessKeyId": "process", "SecretAccessKey": "x"}
    keys["Expiration"] = expiry.isoformat()
    Path("keys.py").write_text(f"open('runs', 'a').write('.'); print({json.dumps(keys)!r})")
    profile = f"credential_process = {sys.executable} -S keys.py\n"
    assert signers(bucket, profile) == {("process", "us-east-1")}
    assert (len(Path("runs").read_text()) > 1) == is_renewed


@pytest.mark.parametrize(
    "profile", ["credential_process = false\n", f"{ROLE}source_profile = absent\n", "nonsense\n"]
)
def test_a_broken_profile_is_an_error_and_nothing_is_sent(bucket, profile):
    Path("config").write_text(f"{BASE}[profile work]\n{profile}")
    message = bucket.run(*QUERY, code=1).stderr
    assert "the AWS profile cannot be used" in message
    assert "hunter2" not in message
    assert not bucket.requests
