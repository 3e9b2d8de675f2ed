"""Files behind a URL, through fsspec, with one policy for timeouts and retries."""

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

from data_tools import secrets
from data_tools.errors import UserError
from data_tools.secrets import UrlParts
from data_tools.storage import waiting

log = logging.getLogger(__name__)

Result = TypeVar("Result")

WEB = ("http", "https")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0
_WARN_AFTER_SECONDS, _FIRST_CONTACT_SECONDS = 5.0, 10.0
_BUFFER_BYTES = 8 << 20
# Trying again cannot mend these. The last few are botocore's, which need not be installed.
_FINAL = (PermissionError, ValueError, TypeError, NotImplementedError)
_FINAL_NAMES = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError")


@dataclass(frozen=True)
class RemoteOptions:
    # How long a request may stay silent, and how long failing ones are tried again.
    timeout_seconds: float = 30.0
    patience_seconds: float = 300.0
    requests: int = 32
    read_ahead_mb: float = 1024.0
    cache: Path | None = None
    cache_gb: float = 100.0


@dataclass(frozen=True)
class Url:
    """Has the few methods of Path that datasets need. A missing file is a FileNotFoundError, as there.

    Only `text` has its password and signature: `str` and `repr` hide them.
    """

    text: str
    options: RemoteOptions = field(default_factory=RemoteOptions, compare=False)

    def __str__(self) -> str:
        return str(UrlParts.of(self.text).hidden())

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    @property
    def protocol(self) -> str:
        return self.text.partition("://")[0]

    @property
    def name(self) -> str:
        return UrlParts.of(self.text).place.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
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
        """For the first request to an address, which may just be mistyped."""
        patience = min(self.options.patience_seconds, _FIRST_CONTACT_SECONDS)
        return replace(self, options=replace(self.options, patience_seconds=patience))

    def size(self) -> int:
        return int(self._call(lambda store: store.size(self._address)))

    def is_file(self) -> bool:
        with suppress(FileNotFoundError):
            return self._call(lambda store: store.info(self._address))["type"] == "file"
        return False

    def iterdir(self) -> list["Url"]:
        if self.protocol in WEB:
            raise UserError(f"{self}: a web server cannot be listed or written to")
        names = self._call(lambda store: store.ls(self._address, detail=False))
        found = (replace(self, text=f"{self.protocol}://{name.rstrip('/')}") for name in names)
        return [url for url in found if url != self]

    def glob(self) -> list["Url"]:
        """What this URL matches, as a pattern."""
        names = self._call(lambda store: store.glob(self._address))
        return [replace(self, text=f"{self.protocol}://{name}") for name in names]

    def read_bytes(self) -> bytes:
        return self._call(lambda store: store.cat_file(self._address))

    def read_range(self, start: int, stop: int) -> bytes:
        def read(store: Any) -> bytes:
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
        return io.BufferedReader(_Download(self), _BUFFER_BYTES)

    def write_bytes(self, data: bytes) -> None:
        try:
            self._call(lambda store: store.pipe_file(self._address, data))
        except FileNotFoundError:
            raise UserError(f"{self}: cannot be written, as its bucket does not exist") from None

    def upload(self, file: IO[bytes]) -> None:
        """`file` needs no name, so a killed process leaves nothing of it behind."""
        file.flush()
        self._call(lambda store: store.put_file(f"/proc/{os.getpid()}/fd/{file.fileno()}", self._address))

    def replace(self, target: "Url") -> None:
        self._call(lambda store: store.cp_file(self._address, target._address))
        self.unlink()

    def unlink(self) -> None:
        with suppress(FileNotFoundError):
            self._call(lambda store: store.rm_file(self._address))

    @property
    def _address(self) -> str:
        """What is requested. A secret that is lacking is left out, as ~/.netrc may supply it."""
        parts = secrets.restored(self.text)
        if parts.lacks_login:
            parts = replace(parts, login="")
        if parts.lacks_query:
            parts = replace(parts, query=parts.without_secrets().query)
        return str(parts)

    @property
    def _lacks_secret(self) -> bool:
        parts = secrets.restored(self.text)
        return parts.lacks_login or parts.lacks_query

    def _failure(self, cause: str) -> UserError:
        """Libraries quote the URL, or a part of it."""
        parts = secrets.restored(self.text)
        for secret in (parts.query, parts.login, parts.login.partition(":")[2]):
            if len(secret) > len(secrets.HIDDEN):
                cause = cause.replace(secret, secrets.HIDDEN)
        if self._lacks_secret:
            cause += (
                ". Its password or signature is never saved: give the dataset's whole URL again, "
                f"in the command (such as data.val=URL) or, for a subset, in {secrets.VARIABLE}=URL"
            )
        return UserError(f"{self}: {cause}")

    def _call(self, action: Callable[[Any], Result]) -> Result:
        options, started = self.options, time.monotonic()
        try:
            store = _filesystem(self.protocol, options.timeout_seconds, options.requests, os.getpid())
        except (ImportError, ValueError) as error:
            remedy = "pip install s3fs" if self.protocol == "s3" else str(error)
            raise UserError(f"{self}: cannot open {self.protocol}:// URLs: {remedy}") from None
        pause, has_warned = _FIRST_PAUSE, False
        while True:
            try:
                return waiting.wait_for(lambda: action(store))
            except waiting.GaveUp:
                raise
            except FileNotFoundError:
                if self._lacks_secret:  # Many servers deny that a protected file is there.
                    raise self._failure("not found") from None
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None
            except Exception as error:  # Every back end has errors of its own for a lost connection.
                cause, waited = str(error) or type(error).__name__, time.monotonic() - started
                if _is_final(error):
                    raise self._failure(cause) from None
                if waited >= options.patience_seconds:
                    raise self._failure(f"the storage still fails after {waited:.0f} s: {cause}") from None
            if waited > _WARN_AFTER_SECONDS and not has_warned:
                has_warned = True
                _warn_of_outage(str(self.parent), int(time.monotonic() // 60))
            # Jitter keeps the ranks of a cluster from coming back all at once.
            waiting.sleep(min(pause * (0.5 + _jitter.random()), options.patience_seconds - waited))
            pause = min(2 * pause, _LONGEST_PAUSE)


_jitter = random.SystemRandom()


def _is_final(error: Exception) -> bool:
    is_refusal = isinstance(error, OSError) and error.errno == errno.EINVAL
    return is_refusal or isinstance(error, _FINAL) or type(error).__name__ in _FINAL_NAMES


@cache
def _warn_of_outage(folder: str, minute: int) -> None:
    log.warning("%s: requests are failing; trying again", folder)


@cache
def _filesystem(protocol: str, timeout: float, requests: int, pid: int) -> Any:
    """One per process, because connections do not survive a fork."""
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
        self._url, self._size, self._position = url, url.size(), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        start, self._position = self._position, min(self._size, self._position + len(buffer))
        if count := self._position - start:
            buffer[:count] = self._url.read_range(start, self._position)
        return count
