"""A `thence serve` on ports of its own, and the ways to talk to it."""

import http.client
import json
import re
import ssl
import subprocess
from pathlib import Path

import psycopg
from conftest import BINARY
from running import text_of, until


def ticks(process):
    """The processor time that it has used, in hundredths of a second."""
    return sum(map(int, text_of(f"/proc/{process.pid}/stat").split()[13:15]))


def make_certificate():
    """`cert.pem` and `key.pem`, for 127.0.0.1."""
    make = """openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes
        -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1
        -addext basicConstraints=CA:FALSE -keyout key.pem -out cert.pem"""
    subprocess.run(make.split(), check=True, capture_output=True)


class Server:
    """Its database is `db` and its log `log`, in the current folder."""

    def __init__(self, *flags):
        self.flags, self.headers, self.is_secure = flags, {}, "--tls-cert" in flags
        self.start()

    def start(self):
        ports = [
            f"--{protocol}=127.0.0.1:0"
            for protocol in ("pg", "http")
            if f"--{protocol}" not in self.flags
        ]
        command = [BINARY, "serve", "--db", "db", "--maintain-every", "50ms", *ports, *self.flags]
        with open("log", "w") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log)
        until(lambda: text_of("log").endswith("/\n") or self.process.poll() is not None)
        found = re.search(r":(\d+)/thence and .*:(\d+)/", text_of("log"))
        assert found, text_of("log")
        self.pg, self.port = map(int, found.groups())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def connection(self):
        if not self.is_secure:
            return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        trust = ssl.create_default_context(cafile="cert.pem")
        return http.client.HTTPSConnection("127.0.0.1", self.port, timeout=60, context=trust)

    def call(self, path, body=None, **headers):
        """The status and the body. A header's underscores stand for dashes."""
        headers = self.headers | {name.replace("_", "-"): value for name, value in headers.items()}
        body = json.dumps(body) if isinstance(body, dict) else body
        connection = self.connection()
        try:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            data = response.read()
        finally:
            connection.close()
        is_json = response.headers["content-type"] == "application/json"
        return response.status, json.loads(data) if is_json else data

    def sql(self, text, params=None):
        status, found = self.call("/v1/query", {"sql": text, "params": params})
        assert status == 200, found
        return [tuple(row.values()) for row in found["rows"]]

    def refusal(self, text):
        """The status, the SQLSTATE and the message."""
        status, found = self.call("/v1/query", {"sql": text})
        assert status != 200, text
        return status, found["error"]["code"], found["error"]["message"]

    def connect(self, **options):
        given = {"host": "127.0.0.1", "port": self.pg, "dbname": "thence", "autocommit": True}
        return psycopg.connect(**given | options)

    def psql(self, *commands):
        address = f"postgresql://127.0.0.1:{self.pg}/thence"
        command = ["psql", "-XA", address, *(f"--command={sql}" for sql in commands)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        return done.stdout + done.stderr

    def resident(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) << 10
