"""Read and write files behind a URL through fsspec, with one policy for timeouts and retries."""

import errno
import io
import logging
import os
import posixpath
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import quote

import tenacity

from data_tools import secrets
from data_tools.errors import UserError
from data_tools.secrets import UrlParts
from data_tools.storage import waiting

log = logging.getLogger(__name__)

Result = TypeVar("Result")

WEB = ("http", "https")
# The pause between tries doubles from 0.05 s to 10 s.
_BACKOFF = tenacity.wait_exponential(multiplier=0.05, max=10)
# Jitter keeps ranks from all coming back at once. tenacity's own would draw from the seeded global generator.
_jitter = random.SystemRandom()
_WARN_AFTER_SECONDS = 5.0
_FIRST_CONTACT_SECONDS = 10.0
_BUFFER_BYTES = 8 << 20
# Trying again cannot mend these. Those given by name are botocore's, which need not be installed.
_FINAL = (waiting.GaveUp, FileNotFoundError, PermissionError, ValueError, TypeError, NotImplementedError)
_FINAL_NAMES = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError")
# The Hugging Face Hub's answers to a bad request, a missing token and a gated repository.
_REFUSALS = (400, 401, 403)


class Outage(UserError):
    """A store kept failing for longer than the patience, in a way that may yet pass."""


@dataclass(frozen=True)
class RemoteOptions:
    """Settings for reading remote datasets.

    Attributes:
        timeout_seconds: How long a request may stay silent.
        patience_seconds: How long a failing request is tried again.
        requests: How many requests may be under way at once.
        read_ahead_mb: How much may be fetched ahead of its use, in MiB.
        cache: A local folder in which to keep what has been fetched.
        cache_gb: The most that the cache may hold.
    """

    timeout_seconds: float = 30.0
    patience_seconds: float = 300.0
    requests: int = 32
    read_ahead_mb: float = 1024.0
    cache: Path | None = None
    cache_gb: float = 100.0


@dataclass(frozen=True)
class Url:
    """A remote file or folder, with the few methods of `Path` that datasets need.

    A missing file raises FileNotFoundError, as it does for a Path. Only `text` has the URL's password and
    signature: `str` and `repr` hide them.
    """

    text: str
    options: RemoteOptions = field(default_factory=RemoteOptions, compare=False)

    def __str__(self) -> str:
        return str(UrlParts.of(self.text).hidden())

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    @property
    def protocol(self) -> str:
        """The URL's scheme, such as `"s3"` or `"https"`."""
        return self.text.partition("://")[0]

    @property
    def name(self) -> str:
        """The last part of the URL's path."""
        return UrlParts.of(self.text).place.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        """The folder that holds this file."""
        return self / ".."

    def __truediv__(self, name: str) -> "Url":
        parts = UrlParts.of(self.text)
        if self.protocol in WEB:
            host, _, folder = parts.place.partition("/")
            place = host + posixpath.normpath(posixpath.join("/", folder.strip("/"), f"./{quote(name)}"))
        else:
            place = posixpath.normpath(f"{parts.place}/{name}")
        return replace(self, text=str(replace(parts, place=place)))

    def impatient(self) -> "Url":
        """Return a copy that stops retrying soon, for a first request, as the address may be mistyped."""
        patience = min(self.options.patience_seconds, _FIRST_CONTACT_SECONDS)
        return replace(self, options=replace(self.options, patience_seconds=patience))

    def size(self) -> int:
        """Return the file's size in bytes."""
        return int(self._call(lambda store: store.size(self._address)))

    def is_file(self) -> bool:
        """Return whether a file exists at this URL."""
        with suppress(FileNotFoundError):
            return self._call(lambda store: store.info(self._address))["type"] == "file"
        return False

    def iterdir(self) -> list["Url"]:
        """List what this folder holds."""
        if self.protocol in WEB:
            raise UserError(f"{self}: a web server cannot be listed or written to")
        names = self._call(lambda store: store.ls(self._address, detail=False))
        found = (replace(self, text=f"{self.protocol}://{name.rstrip('/')}") for name in names)
        return [url for url in found if url != self]

    def glob(self) -> list["Url"]:
        """List the files that this URL matches as a pattern."""
        names = self._call(lambda store: store.glob(self._address))
        return [replace(self, text=f"{self.protocol}://{name}") for name in names]

    def read_bytes(self) -> bytes:
        """Download the whole file."""
        return self._call(lambda store: store.cat_file(self._address))

    def read_range(self, start: int, stop: int) -> bytes:
        """Download the bytes from `start` up to `stop`. A response of another length is tried again."""

        def read(store: Any) -> bytes:
            """Make one request. Raise ValueError if the file is too short, and OSError if the response is."""
            data = store.cat_file(self._address, start=start, end=stop)
            if len(data) != stop - start:
                if len(data) < stop - start and store.size(self._address) == start + len(data):
                    raise ValueError(
                        f"ends at byte {start + len(data):,}, before byte {stop:,}; copy it again"
                    )
                raise OSError(f"asked for {stop - start:,} bytes from byte {start:,}, and got {len(data):,}")
            return data

        return self._call(read)

    def open(self, mode: str = "rb") -> IO[bytes]:
        """Open the file to be read from its start. `mode` is there to match `Path.open`, and is ignored."""
        return io.BufferedReader(_Download(self), _BUFFER_BYTES)

    def write_bytes(self, data: bytes) -> None:
        """Create or replace the file."""
        try:
            self._call(lambda store: store.pipe_file(self._address, data))
        except FileNotFoundError:
            raise UserError(f"{self}: cannot be written, as its bucket does not exist") from None

    def upload(self, file: IO[bytes]) -> None:
        """Upload an open local file. It needs no name, so a killed process leaves nothing of it behind."""
        file.flush()
        self._call(lambda store: store.put_file(f"/proc/{os.getpid()}/fd/{file.fileno()}", self._address))

    def replace(self, target: "Url") -> None:
        """Move this file to `target`, by copying and then deleting it."""
        self._call(lambda store: store.cp_file(self._address, target._address))
        self.unlink()

    def unlink(self) -> None:
        """Delete the file, if it exists."""
        with suppress(FileNotFoundError):
            self._call(lambda store: store.rm_file(self._address))

    @property
    def _address(self) -> str:
        """The URL to request. A secret that is not known is left out, as ~/.netrc may supply it."""
        parts = secrets.restored(self.text)
        if parts.lacks_login:
            parts = replace(parts, login="")
        if parts.lacks_query:
            parts = replace(parts, query=parts.without_secrets().query)
        return str(parts)

    @property
    def _lacks_secret(self) -> bool:
        """Whether the URL has a `***` that this process cannot fill in."""
        parts = secrets.restored(self.text)
        return parts.lacks_login or parts.lacks_query

    def _failure(self, cause: str, error_type: type[UserError] = UserError) -> UserError:
        """Build the error for a failed request, without any secret that a library quoted in `cause`."""
        parts = secrets.restored(self.text)
        for secret in (parts.query, parts.login, parts.login.partition(":")[2]):
            if len(secret) > len(secrets.HIDDEN):
                cause = cause.replace(secret, secrets.HIDDEN)
        if self._lacks_secret:
            cause += (
                ". Its password or signature is never saved: give the whole URL again, "
                f"in the command (such as data.val=URL) or, for a subset, in {secrets.VARIABLE}=URL"
            )
        return error_type(f"{self}: {cause}")

    def _call(self, action: Callable[[Any], Result]) -> Result:
        """Call `action` with this URL's fsspec file system, and retry until the patience runs out."""
        options = self.options
        try:
            connect = _connector(self.protocol, self._address, options)
        except (ImportError, ValueError) as error:
            remedy = "pip install s3fs" if self.protocol == "s3" else str(error)
            raise UserError(f"{self}: cannot open {self.protocol}:// URLs: {remedy}") from None
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_temporary),
            stop=tenacity.stop_after_delay(options.patience_seconds),
            wait=self._pause,
            sleep=waiting.sleep,
            reraise=True,
        )
        started = time.monotonic()
        try:
            return retrying(waiting.wait_for, lambda: action(connect()))
        except waiting.GaveUp:
            raise
        except FileNotFoundError:
            if self._lacks_secret:  # Many servers deny that a protected file is there.
                raise self._failure("not found") from None
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None
        except Exception as error:
            cause = str(error) or type(error).__name__
            if _is_temporary(error):
                cause = f"the storage still fails after {time.monotonic() - started:.0f} s: {cause}"
                raise self._failure(cause, Outage) from None
            raise self._failure(cause) from None

    def _pause(self, state: tenacity.RetryCallState) -> float:
        """Return the seconds to wait before the next try, and warn if the failures have lasted a while."""
        waited = state.seconds_since_start or 0.0
        if waited > _WARN_AFTER_SECONDS:
            _warn_of_outage(str(self.parent), minute=int(time.monotonic() // 60))
        return min(_BACKOFF(state) * _jitter.uniform(0.5, 1.5), self.options.patience_seconds - waited)


def _is_temporary(error: BaseException) -> bool:
    """Return whether a retry may help. Each back end has its own connection errors, so unknown ones count."""
    if not isinstance(error, Exception) or isinstance(error, _FINAL) or type(error).__name__ in _FINAL_NAMES:
        return False
    if getattr(getattr(error, "response", None), "status_code", None) in _REFUSALS:
        return False
    return not (isinstance(error, OSError) and error.errno == errno.EINVAL)  # s3fs's "bad request".


@cache
def _warn_of_outage(folder: str, minute: int) -> None:
    """Warn of failing requests. The cache makes that once per folder and minute."""
    log.warning("%s: requests are failing; trying again", folder)


def _connector(protocol: str, address: str, options: RemoteOptions) -> Callable[[], Any]:
    """Return a function that gives the file system for one request to `address`."""
    import fsspec

    is_usual = protocol in (*WEB, "s3")
    if is_usual or not fsspec.get_filesystem_class(protocol)._get_kwargs_from_urls(address):
        store = _filesystem(protocol, options.timeout_seconds, options.requests, os.getpid())
        return lambda: store
    # The URL names a host or a login. SFTP's and FTP's connections serve one thread and do not outlive an
    # outage, so each request gets its own.
    is_shared = fsspec.get_filesystem_class(protocol).async_impl
    return lambda: fsspec.url_to_fs(address, use_listings_cache=False, skip_instance_cache=not is_shared)[0]


@cache
def _filesystem(protocol: str, timeout: float, requests: int, pid: int) -> Any:
    """Return a protocol's file system. `pid` gives each process its own, as a fork breaks connections."""
    import fsspec

    if protocol in WEB:
        from data_tools.storage.web import web_filesystem

        return web_filesystem(timeout)
    if protocol != "s3":
        return fsspec.filesystem(protocol, use_listings_cache=False)
    limits = {
        "connect_timeout": timeout,
        "read_timeout": timeout,
        "max_pool_connections": requests,
        "retries": {"total_max_attempts": 1},
    }
    configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    store = fsspec.filesystem("s3", use_listings_cache=False, config_kwargs={**limits, **configured})
    store.retries = 1
    return store


class _Download(io.RawIOBase):
    """Reads a file from its start, a range at a time, so that a failure repeats only that range."""

    def __init__(self, url: Url) -> None:
        self._url = url
        self._size = url.size()
        self._position = 0

    def readable(self) -> bool:
        """Return True, as `io.BufferedReader` requires."""
        return True

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer` with the next bytes, and return how many there were."""
        count = min(len(buffer), self._size - self._position)
        if count:
            buffer[:count] = self._url.read_range(self._position, self._position + count)
        self._position += count
        return count
