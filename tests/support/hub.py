"""A local server that answers as the Hugging Face Hub does, for the dataset repositories in a folder."""

import json
import os
import re
import subprocess
import sys
from http import HTTPStatus
from urllib.parse import parse_qs, unquote, urlsplit

from benchmarks.store import Ranges

TOKEN = "hf_only_for_tests"

_PROGRAM = """
import json, os, sys
from huggingface_hub import hf_hub_url
from data_tools.cli.main import app
from data_tools.errors import UserError

assert hf_hub_url("a/b", "c").startswith(os.environ["HF_ENDPOINT"])
errors = {}
for out, source in json.loads(sys.argv[1]).items():
    try:
        app(["pack", "table", source, out, "--workers=1"], standalone_mode=False)
    except UserError as error:
        errors[out] = str(error)
print(json.dumps(errors))
"""


def pack_tables(server, sources):
    """Pack each source into the folder that is its key, and return the errors by those keys.

    It takes a process of its own, because huggingface_hub fixes its addresses when it is imported.
    """
    settings = {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": TOKEN, "HF_HOME": "hf-home"}
    arguments = [sys.executable, "-c", _PROGRAM, json.dumps(sources)]
    job = subprocess.run(
        arguments, env=os.environ | settings, stdout=subprocess.PIPE, check=True, timeout=120
    )
    return json.loads(job.stdout.splitlines()[-1])


class Hub(Ranges):
    """Serves `datasets/OWNER/NAME/...` at any revision. A repository named `private` needs TOKEN,
    and one named `gated` lists its files but refuses them.
    """

    def do_GET(self):
        url = urlsplit(self.path)
        asked = re.fullmatch(
            r"/(api/)?(datasets/[^/]+/[^/]+)(?:/(tree|resolve|revision)/[^/]+/?(.*))?", url.path
        )
        if not asked or not (self.server.folder / asked[2]).is_dir():
            return self.answer({}, HTTPStatus.NOT_FOUND, "RepoNotFound")
        if asked[2].endswith("/private") and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer({}, HTTPStatus.UNAUTHORIZED, "RepoNotFound")
        if not asked[1] and asked[2].endswith("/gated"):
            return self.answer({}, HTTPStatus.FORBIDDEN)
        if not asked[1]:
            self.path = f"/{asked[2]}/{asked[4]}"
            return super().do_GET()
        if asked[3] != "tree":
            return self.answer({"id": asked[2].removeprefix("datasets/")})
        top = self.server.folder / asked[2]
        folder = top / unquote(asked[4])
        if not folder.is_dir():
            return self.answer({}, HTTPStatus.NOT_FOUND, "EntryNotFound")
        is_recursive = parse_qs(url.query.lower()).get("recursive") == ["true"]
        return self.answer([_entry(path, top) for path in folder.glob("**/*" if is_recursive else "*")])

    def answer(self, content, status=HTTPStatus.OK, error=None):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(body)


def _entry(path, top):
    kind = "directory" if path.is_dir() else "file"
    return {
        "type": kind,
        "path": path.relative_to(top).as_posix(),
        "size": path.stat().st_size,
        "oid": "0" * 40,
    }
