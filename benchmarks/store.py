"""A web server on this machine that stands in for an object store, and counts what it sends."""

import multiprocessing
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote

_FORK = multiprocessing.get_context("fork")


class Store(ThreadingHTTPServer):
    """Serves a folder on a free local port, and waits `latency` seconds before each answer."""

    request_queue_size = 256

    def __init__(self, folder: Path, latency: float = 0.0, handler: "type[Ranges] | None" = None) -> None:
        super().__init__(("127.0.0.1", 0), handler or Ranges)
        self.folder = folder
        self.latency = latency
        self.url = f"http://127.0.0.1:{self.server_port}"
        self._sent = _FORK.Array("q", 2)

    def count(self, size: int) -> None:
        with self._sent.get_lock():
            self._sent[0] += 1
            self._sent[1] += size

    def take_counts(self) -> tuple[int, int]:
        """Return the number of requests for tars since the last call, and their bytes."""
        with self._sent.get_lock():
            requests, size = self._sent[:]
            self._sent[:] = [0, 0]
        return requests, size

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignore errors, because clients hang up whenever they have what they need."""

    @contextmanager
    def running(self) -> Iterator["Store"]:
        """Serve from a process of its own, so that the server does not share the client's interpreter."""
        process = _FORK.Process(target=self.serve_forever, daemon=True)
        process.start()
        self.server_close()
        try:
            yield self
        finally:
            process.kill()
            process.join()


class Ranges(BaseHTTPRequestHandler):
    """Answers requests for a file, or for a range of its bytes."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Store

    def do_GET(self) -> None:
        time.sleep(self.server.latency)
        path = (self.server.folder / unquote(self.path).lstrip("/")).resolve()
        if not path.is_file() or not path.is_relative_to(self.server.folder.resolve()):
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        size = path.stat().st_size
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, stop = (int(wanted[1]), min(size, int(wanted[2]) + 1)) if wanted else (0, size)
        if wanted and start >= size:
            self.send_error(HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)
            return
        if path.suffix == ".tar" and self.command == "GET":
            self.server.count(stop - start)
        self.send_response(HTTPStatus.PARTIAL_CONTENT if wanted else HTTPStatus.OK)
        self.send_header("Content-Length", str(stop - start))
        if wanted:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        self.end_headers()
        if self.command == "GET":
            self.send_range(path, start, stop)

    def do_HEAD(self) -> None:
        """Answer HEAD requests too, which an S3 client needs."""
        self.do_GET()

    def send_range(self, path: Path, start: int, stop: int) -> None:
        with path.open("rb") as file, suppress(ConnectionError):
            self.connection.sendfile(file, start, stop - start)

    def log_message(self, format: str, *arguments: Any) -> None:
        """Log nothing."""
