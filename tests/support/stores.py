"""Stores for uploads: a line to the S3 server that can be cut, and a real FTP server with a password."""

import os
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from ds_train.distributed.launch import free_port
from tests.support.helpers import wait_until
from tests.support.servers import is_listening

PASSWORD = "s3cr3t-pa55"


class Line(socketserver.ThreadingTCPServer):
    """Passes connections on to the S3 server, and counts the bytes that clients send.

    Attributes:
        is_down: While it is true, every connection is cut.
        on_sent: Is called with the bytes that a client sends, before they are passed on.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.server_port = urlsplit(os.environ["AWS_ENDPOINT_URL"]).port
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.is_down = False
        self.sent = 0
        self.on_sent = lambda data: None

    def handle_error(self, request, client_address):
        """Clients are killed, and connections are cut."""


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.server_port)) as store:
            answers = threading.Thread(target=self.relay, args=(store, self.request), daemon=True)
            answers.start()
            self.relay(self.request, store)
            answers.join()

    def relay(self, source, target):
        with suppress(OSError):
            while data := source.recv(1 << 18):
                if source is self.request:
                    self.server.sent += len(data)
                    self.server.on_sent(data)
                if self.server.is_down:
                    break
                target.sendall(data)
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@contextmanager
def line_to_s3():
    """Needs the `s3` fixture. A process uses the line if AWS_ENDPOINT_URL is its `url`."""
    with Line() as line:
        threading.Thread(target=line.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield line
        finally:
            line.shutdown()


@contextmanager
def ftp_server(folder):
    """Yields a URL that has the password in it."""
    port = free_port()
    options = ["-i", "127.0.0.1", "-p", str(port), "-d", folder, "-w", "-u", "me", "-P", PASSWORD]
    with subprocess.Popen([sys.executable, "-m", "pyftpdlib", *options], stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: is_listening(port))
            yield f"ftp://me:{PASSWORD}@127.0.0.1:{port}"
        finally:
            server.kill()
