"""A URL's password or signature reaches its server, and no file or message."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from data_tools import secrets
from data_tools.cli.main import app
from data_tools.errors import UserError, describe
from data_tools.reader import Dataset
from data_tools.storage.location import locate
from data_tools.storage.remote import RemoteOptions
from tests.support.datasets import by_id, shard, tar_of
from tests.support.helpers import dataset_of, picture, record
from tests.support.protected import files_with_secrets, protected_server, signed, with_password

BOTH_KINDS = pytest.mark.parametrize("url_of", [with_password, signed])


@pytest.fixture
def server(tmp_path, monkeypatch):
    dataset_of(tmp_path / "d", [record(at) for at in range(6)])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    with protected_server(tmp_path) as running:
        yield running


def forget_secrets():
    """As a new process would have."""
    secrets._logins.clear()
    secrets._queries.clear()
    secrets._remember_all.cache_clear()


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("http://me:SECRET@host:80/a", "http://***@host:80/a"),
        ("https://SECRET@host", "https://***@host"),
        ("http://me:S@E/C#R?ET@host/a", "http://***@host/a"),
        ("http://me:SECRET word@host/a", "http://***@host/a"),
        ("http://host/a?SECRET", "http://host/a?***"),
        ("http://host/a?sig=SECRET&version=2", "http://host/a?version=2&***"),
        ("http://host/a?next=http://other/b&sig=SECRET", "http://host/a?***"),
        ("s3://key:SEC/RET@bucket/a", "s3://***@bucket/a"),
        ("abfs://container@account/a?sig=SECRET", "abfs://container@account/a?***"),
        ("s3://bucket/part-?/*", "s3://bucket/part-?/*"),
        ("http://[::1]:80/data@v1", "http://[::1]:80/data@v1"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    location = locate(url)
    assert location.text == url
    assert (str(location), repr(location)) == (shown, f"Url({shown!r})")
    assert str(UserError(f"{url}: bad, like {url!r}.")) == f"{shown}: bad, like {shown!r}."
    assert secrets.hide(shown) == shown


def test_a_url_that_was_taken_for_a_path_is_hidden_too():
    with pytest.raises(FileNotFoundError) as caught:
        Path("https://me:SECRET@host/a.csv").read_text()
    assert describe(caught.value) == "error: https:/***@host/a.csv: No such file or directory"


def test_a_usage_error_quotes_no_secret():
    result = CliRunner().invoke(app, ["info", "d", "http://me:SECRET@host/a"])
    assert result.exit_code == 2 and "***@host" in result.output and "SECRET" not in result.output


@BOTH_KINDS
def test_a_subset_saves_no_secret_and_takes_it_again(server, url_of, tmp_path, monkeypatch):
    url = url_of(server, "d")
    printed = shard("subset", url, "part", "--where=id") + shard("preview", url, "page.html")
    printed += shard("info", url) + shard("verify", url) + shard("unpack", url, "files")
    assert by_id(Dataset(url, RemoteOptions(cache=tmp_path / "cache"))) == by_id(Dataset("d"))
    assert "SECRET" not in printed and not files_with_secrets(tmp_path)

    forget_secrets()
    with pytest.raises(UserError, match=r"HTTP 403.*never saved.*DS_SHARD_URLS=URL"):
        by_id(Dataset("part"))
    monkeypatch.setenv("DS_SHARD_URLS", f"http://other:one@elsewhere {url}")
    assert by_id(Dataset("part")) == by_id(Dataset("d"))


@BOTH_KINDS
def test_adopted_tars_are_named_without_their_secret(server, url_of, tmp_path, monkeypatch):
    for number in range(2):
        tar_of(f"in/{number}.tar", {f"{number}.jpg": picture(number)})
    assert "SECRET" not in shard("index", url_of(server, "in/{0..1}.tar"), "out")
    assert not files_with_secrets(tmp_path)
    forget_secrets()
    monkeypatch.setenv("DS_SHARD_URLS", url_of(server, "in/{0..1}.tar"))
    assert by_id(Dataset("out")) == {str(number): [picture(number)] for number in range(2)}


@BOTH_KINDS
def test_a_released_subset_with_a_secret_opens_and_passes_none_on(server, url_of, tmp_path):
    shard("subset", url_of(server, "d"), "old", "--where=id")
    name, manifest = Dataset("old").manifest.shards[0].name, Path("old/manifest.json")
    manifest.write_text(manifest.read_text().replace(name, url_of(server, "d/shard-000000.tar")))
    forget_secrets()
    assert by_id(Dataset("old")) == by_id(Dataset("d"))
    assert "SECRET" not in shard("subset", "old", "new", "--where=id")
    assert files_with_secrets(tmp_path) == [str(tmp_path / manifest)]


def test_a_secret_goes_to_no_other_host_and_a_signature_to_no_other_folder():
    locate("https://me:SECRET@host/a/train?sig=SECRET")
    assert str(secrets.restored("https://***@host/b?***")) == "https://me:SECRET@host/b?***"
    for other in ("https://***@other/a/train?***", "http://***@host/a/train?***", "https://***@host:1/a?***"):
        assert str(secrets.restored(other)) == other


@pytest.mark.parametrize(
    "form",
    ["http://me:SECRET@{}/d", "http://{}/d?sig=SECRET", "http://me:SEC/RET@{}/d", "odd://me:SECRET@{}"],
)
def test_a_failed_request_quotes_no_secret(server, form):
    with pytest.raises(UserError, match=r"\*\*\*") as caught:
        Dataset(form.format(server.url.removeprefix("http://")), RemoteOptions(patience_seconds=0))
    assert "SEC" not in str(caught.value) and "RET" not in str(caught.value)
