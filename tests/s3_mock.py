"""Just enough of S3, in this process, with small limits and answers that can be lost."""

import hashlib
import http.server
import os
import re
import subprocess
import threading
import uuid
from urllib.parse import parse_qsl, unquote, urlsplit

from conftest import BINARY

DATE = "Tue, 02 Jan 2024 00:00:00 GMT"


def tag_of(data):
    return f'"{hashlib.sha1(data).hexdigest()}"'


def element(name, content):
    return f"<{name}>{content}</{name}>"


class Bucket:
    """`intercept(operation, key, perform)` gives each answer, as a status, a body and headers."""

    def __init__(self):
        self.objects, self.metadata, self.uploads = {}, {}, {}
        self.requests = []
        self.copy_limit, self.heeds_if_match = 5 * 10**9, True
        self.intercept = lambda operation, key, perform: perform()
        self.server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.bucket = self
        self.settings = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server.server_port}",
            "AWS_ACCESS_KEY_ID": "mock",
            "AWS_SECRET_ACCESS_KEY": "mock",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()

    def environment(self):
        return {k: v for k, v in os.environ.items() if not k.startswith("AWS_")} | self.settings

    def run(self, *arguments, code=0):
        command = [BINARY, *arguments]
        done = subprocess.run(
            command, env=self.environment(), capture_output=True, text=True, timeout=120
        )
        assert done.returncode == code, done.stderr
        return done

    def list(self, key, query, headers, body):
        prefix, found = query.get("prefix", ""), {}
        for name, data in sorted(self.objects.items()):
            if not name.startswith(prefix):
                continue
            first, slash, _ = name.removeprefix(prefix).partition("/")
            if slash and "delimiter" in query:
                found[first] = element("CommonPrefixes", element("Prefix", f"{prefix}{first}/"))
            else:
                facts = element("Size", len(data)) + element("LastModified", "2024-01-02T00:00:00Z")
                found[name] = element("Contents", element("Key", name) + facts)
        return 200, element("ListBucketResult", "".join(found.values())), {}

    def get(self, key, query, headers, body):
        if key not in self.objects:
            return 404, "", {}
        data = self.objects[key]
        facts = {"ETag": tag_of(data), "Last-Modified": DATE} | self.metadata.get(key, {})
        if self.heeds_if_match and headers.get("If-Match", tag_of(data)) != tag_of(data):
            return 412, "", {}
        if "Range" not in headers:
            return 200, data, facts
        start, last = map(int, re.findall(r"\d+", headers["Range"]))
        piece = data[start : last + 1]
        span = f"bytes {start}-{start + len(piece) - 1}/{len(data)}"
        return 206, piece, facts | {"Content-Range": span}

    head = get

    def put(self, key, query, headers, body):
        if "If-None-Match" in headers and key in self.objects:
            return 412, "", {}
        self.objects[key], self.metadata[key] = body, {}
        return 200, "", {"ETag": tag_of(body)}

    def copy(self, key, query, headers, body):
        data = self.objects[unquote(headers["x-amz-copy-source"]).split("/", 1)[1]]
        if len(data) > self.copy_limit:
            return 400, element("Error", element("Code", "InvalidRequest")), {}
        self.objects[key] = data
        return 200, element("CopyObjectResult", element("ETag", tag_of(data))), {}

    def delete(self, key, query, headers, body):
        keys = re.findall("<Key>(.*?)</Key>", body.decode())
        for name in keys:
            self.objects.pop(name, None)
        deleted = "".join(element("Deleted", element("Key", name)) for name in keys)
        return 200, element("DeleteResult", deleted), {}

    def begin(self, key, query, headers, body):
        name = uuid.uuid4().hex
        self.uploads[name] = {}, {k: v for k, v in headers.items() if k.startswith("x-amz-meta-")}
        return 200, element("InitiateMultipartUploadResult", element("UploadId", name)), {}

    def part(self, key, query, headers, body):
        self.uploads[query["uploadId"]][0][int(query["partNumber"])] = body
        return 200, "", {"ETag": tag_of(body)}

    def complete(self, key, query, headers, body):
        if query["uploadId"] not in self.uploads:
            return 404, element("Error", element("Code", "NoSuchUpload")), {}
        parts, self.metadata[key] = self.uploads.pop(query["uploadId"])
        self.objects[key] = b"".join(data for _, data in sorted(parts.items()))
        return 200, element("CompleteMultipartUploadResult", element("ETag", "whole")), {}

    def abort(self, key, query, headers, body):
        return 204 if self.uploads.pop(query["uploadId"], None) else 404, "", {}


def operation_of(method, query, headers):
    if "uploadId" in query:
        return {"PUT": "part", "POST": "complete", "DELETE": "abort"}[method]
    for word, operation in ("list-type", "list"), ("delete", "delete"), ("uploads", "begin"):
        if word in query:
            return operation
    return "copy" if "x-amz-copy-source" in headers else method.lower()


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle_any(self):
        bucket, url = self.server.bucket, urlsplit(self.path)
        key = unquote(url.path).removeprefix("/data").removeprefix("/")
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        bucket.requests.append(self.headers)
        operation = operation_of(self.command, query, self.headers)
        status, content, headers = bucket.intercept(
            operation, key, lambda: getattr(bucket, operation)(key, query, self.headers, body)
        )
        content = content.encode() if isinstance(content, str) else content
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = handle_any
