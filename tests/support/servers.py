"""Servers on this machine: a real S3 server, and a web server that misbehaves."""

import itertools
import os
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from http import HTTPStatus

from benchmarks.store import Ranges, Store
from ds_train.distributed.launch import free_port
from tests.support.helpers import BIN, wait_until


class Unreliable(Ranges):
    """The file `faults` in the served folder lists what to do to requests, in turn and then again."""

    turns = itertools.count()

    def do_GET(self):
        faults = self.server.folder / "faults"
        plan = faults.read_text().split() if faults.exists() else ["ok"]
        self.fault = plan[next(self.turns) % len(plan)]
        if self.fault.startswith("tars:"):
            self.fault = self.fault[5:] if self.path.endswith(".tar") else "ok"
        if self.fault == "no-range":
            del self.headers["Range"]
        if self.fault.isdecimal():
            self.send_error(HTTPStatus(int(self.fault)))
        elif self.fault in ("drop", "hang"):
            time.sleep(30 if self.fault == "hang" else 0)
            self.close_connection = True
        elif self.fault == "portal":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 13\r\n\r\n<h1>Wait</h1>")
        else:
            super().do_GET()

    def send_range(self, path, start, stop):
        if self.fault == "cut":
            super().send_range(path, start, start + (stop - start) // 2 or 1)
            self.close_connection = True
        elif self.fault == "noise":
            self.wfile.write(os.urandom(stop - start))
        else:
            super().send_range(path, start, stop)


def web_server(folder):
    return Store(folder, handler=Unreliable).running()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def s3_server():
    """Yields the environment that leads to it. It has the bucket `data`."""
    port = free_port()
    arguments = [BIN / "moto_server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: is_listening(port))
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            direct.open(urllib.request.Request(f"http://127.0.0.1:{port}/data", method="PUT")).close()
            yield {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
                "AWS_ACCESS_KEY_ID": "test",
                "AWS_SECRET_ACCESS_KEY": "test",
                "AWS_DEFAULT_REGION": "us-east-1",
            }
        finally:
            server.kill()
