"""A web server that wants a password or a signature."""

import base64
from http import HTTPStatus

from benchmarks.store import Ranges, Store

LOGIN, SIGNATURE = "me:SECRET-word", "se=2030&sig=SECRET/sign/"


class Protected(Ranges):
    def do_GET(self):
        self.path, _, query = self.path.partition("?")
        has_password = self.headers["Authorization"] == f"Basic {base64.b64encode(LOGIN.encode()).decode()}"
        if has_password or query == SIGNATURE:
            super().do_GET()
        else:
            self.send_error(HTTPStatus.FORBIDDEN)


def protected_server(folder):
    return Store(folder, handler=Protected).running()


def with_password(server, name):
    return f"{server.url.replace('://', f'://{LOGIN}@')}/{name}"


def signed(server, name):
    return f"{server.url}/{name}?{SIGNATURE}"


def files_with_secrets(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return [str(path) for path in paths if b"SECRET" in path.read_bytes() or "SECRET" in str(path)]
