"""Servers on loopback for the tests of URLs: a web server that also stands for the Hub, and moto's S3 server.

This file also runs as a web server by itself, for the benchmarks: servers.py DIRECTORY SECONDS_OF_LATENCY.
"""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

_COMMIT = "0" * 40


class WebServer(ThreadingHTTPServer):
    """It serves a directory, whose subdirectory hub/OWNER/NAME is also that dataset of a Hub.

    `fault` is called with each request for a file's content, and may return a status to answer with, or a tuple with
    the number of bytes after which the connection is to be dropped.
    """

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, directory, latency=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.directory, self.latency = Path(directory), latency
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault, self.gives_ranges, self.token = lambda path, start, end: None, True, None
        self.sent, self.hub_requests = [], 0  # `sent` has the path, the start and the size of each response
        self.api_calls, self.fault_headers = 0, {"Retry-After": "0"}

    def bytes_sent(self, suffix=""):
        return sum(size for path, _, size in self.sent if path.endswith(suffix))

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        time.sleep(self.server.latency)
        path = unquote(urlsplit(self.path).path)
        if match := re.fullmatch(r"/(api/)?datasets/([^/]+/[^/]+)(?:/(\w+)/[^/]+/?(.*))?", path):
            self.server.api_calls += bool(match[1])
            self._hub(self.server.directory / "hub" / match[2], *match.groups()[1:])
            return
        file = self.server.directory / path.lstrip("/")
        if file.is_dir():
            names = [quote(one.name) + "/" * one.is_dir() for one in file.iterdir()]
            links = "".join(f'<a href="{name}">{name}</a>' for name in ("?C=N;O=D", *names))
            self._answer(200, links.encode(), {"Content-Type": "text/html"})
        elif file.is_file():
            self._file(file, path)
        else:
            self._answer(404)

    do_HEAD = do_GET

    def _hub(self, root, name, action, rest):
        self.server.hub_requests += 1
        if not root.is_dir() or self.headers.get("Authorization") != (
            self.server.token and f"Bearer {self.server.token}"
        ):
            self._answer(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif action == "resolve":
            self._answer(302, b"", {"Location": quote(f"/hub/{name}/{rest}") + "?Signature=signed"})
        elif action != "tree":
            self._answer(200, json.dumps({"id": name, "sha": _COMMIT}).encode())
        elif not (root / rest).is_dir():
            self._answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        else:
            found = (root / rest).rglob("*") if "recursive=true" in self.path.lower() else (root / rest).iterdir()
            entries = [
                {"type": "file" if one.is_file() else "directory", "path": str(one.relative_to(root))}
                | {"size": one.stat().st_size, "oid": f"{one.stat().st_mtime_ns:040x}"}
                for one in sorted(found)
            ]
            self._answer(200, json.dumps(entries).encode())

    def _file(self, file, path):
        match = self.server.gives_ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, last = (int(match[1]), int(match[2] or sys.maxsize)) if match else (0, sys.maxsize)
        if isinstance(fault := self.server.fault(path, start, last + 1), int):
            self._answer(fault, b"", self.server.fault_headers)
            return
        with file.open("rb") as stream:
            status = os.fstat(stream.fileno())
            size = min(last + 1, status.st_size) - start
            if match and size <= 0:
                self._answer(416, b"", {"Content-Range": f"bytes */{status.st_size}"})
                return
            headers = {"ETag": f'"{status.st_mtime_ns:x}"', "Content-Length": size}
            headers |= {"Content-Range": f"bytes {start}-{start + size - 1}/{status.st_size}"} if match else {}
            self._start(206 if match else 200, headers)
            if fault and fault[0] < size:
                size, self.close_connection = fault[0], True
            if size and self.command == "GET":
                self.server.sent.append((path, start, size))
                self.connection.sendfile(stream, start, size)

    def _answer(self, status, body=b"", headers=None):
        self._start(status, {"Content-Length": len(body), "Content-Type": "application/json", **(headers or {})})
        self.wfile.write(body * (self.command != "HEAD"))

    def _start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()


class _FlakyHandler(_Handler):
    """It passes each request on to the server's `upstream`, unless `fault` gives a status for its method and path."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if status := self.server.fault(self.command, self.path):
            self._answer(status, b"<Error><Code>InternalError</Code><Message>try again</Message></Error>")
            return
        with contextlib.closing(http.client.HTTPConnection(urlsplit(self.server.upstream).netloc)) as upstream:
            upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            response = upstream.getresponse()
            self._start(response.status, dict(response.getheaders()))
            self.wfile.write(response.read())

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET


@contextlib.contextmanager
def flaky_proxy(upstream):
    with web_server(".") as server:
        server.RequestHandlerClass, server.upstream = _FlakyHandler, upstream
        yield server


@contextlib.contextmanager
def web_server(directory, latency=0.0):
    with WebServer(directory, latency) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def s3_server(directory):
    """Yield the environment in which every AWS client goes to this server, with dummy keys, and nowhere else."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(directory / "no-config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(directory / "no-credentials"),
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(
        command, env=os.environ | env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while True:
                assert server.poll() is None, "the S3 server did not start"
                with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield env
        finally:
            server.terminate()


if __name__ == "__main__":
    with web_server(sys.argv[1], float(sys.argv[2])) as running:
        print(running.url, flush=True)
        sys.stdin.read()
