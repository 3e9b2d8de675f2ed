"""Files of a pretrained model, from a mirror that answers for an absent file with a bare 404."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from data_tools.errors import UserError
from ds_train.modeling import hub
from ds_train.util import byte_progress
from ds_train.util.messages import show_messages


class Mirror(BaseHTTPRequestHandler):
    def do_HEAD(self):
        is_found = self.path.endswith(("/tokenizer.json", "/pytorch_model.bin"))
        self.send_response(200 if is_found else 404)
        for name, value in {"X-Repo-Commit": "0" * 40, "ETag": self.path[-3:], "Content-Length": 2}.items():
            if is_found:
                self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"{}")

    def log_message(self, *_):
        pass


def test_absent_files_are_passed_over_on_a_mirror_and_offline(tmp_path, monkeypatch, capsys):
    show_messages()
    monkeypatch.setattr(byte_progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(byte_progress, "_SECONDS_PER_LINE", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        for is_offline in (False, True):
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
            assert [path.name for path in hub.processor_files("model", "lab/net")] == ["tokenizer.json"]
            assert hub.pretrained_weights("model", "lab/net").name == "pytorch_model.bin"
            with pytest.raises(UserError, match="cannot fetch" if is_offline else "has no config.json"):
                hub.pretrained_file("model", "lab/net", "config.json")
        server.shutdown()
    assert "pytorch_model.bin: 2 B of 2 B" in capsys.readouterr().err  # A job's log shows downloads.
