"""Read from web servers, through fsspec's HTTP file system with two corrections.

Left as it is, fsspec takes a whole file for the range that it asked for, and an outage for a missing file.
"""

import logging
from functools import cache
from http import HTTPStatus
from typing import Any

import aiohttp
from fsspec.implementations.http import HTTPFileSystem

log = logging.getLogger(__name__)

_TEMPORARY_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_EARLY, HTTPStatus.TOO_MANY_REQUESTS)


class _WebFileSystem(HTTPFileSystem):
    """An HTTP file system that checks the range and the status of each response."""

    async def _cat_file(self, url: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        """Return a file's bytes from `start` to `end`, even from a server that ignores ranges."""
        if start is None or end is None:
            async with await self._request(url, {}) as response:
                return await response.read()
        async with await self._request(url, {"Range": f"bytes={start}-{end - 1}"}) as response:
            if response.status == HTTPStatus.PARTIAL_CONTENT:
                given = response.headers.get("Content-Range", "")
                if not given.startswith(f"bytes {start}-"):
                    raise OSError(f"asked for bytes from {start}, and got {given!r}")
                return await response.read()
            # The server is sending the whole file, so discard what comes before the range.
            for left in range(start, 0, -(1 << 20)):
                await response.content.readexactly(min(left, 1 << 20))
            data = await response.content.readexactly(end - start)
            _warn_of_ignored_ranges(str(response.url.origin()))
            return data

    async def _info(self, url: str, **_: Any) -> dict[str, Any]:
        """Find a file's size by asking for its first byte, because signed URLs refuse HEAD requests."""
        async with await self._request(url, {"Range": "bytes=0-0"}) as response:
            size = response.content_length
            if response.status == HTTPStatus.PARTIAL_CONTENT:
                size = int(response.headers["Content-Range"].rpartition("/")[2])
            elif size is None:
                size = sum([len(chunk) async for chunk in response.content.iter_any()])
            return {"name": url, "type": "file", "size": size}

    async def _request(self, url: str, headers: dict[str, str]) -> aiohttp.ClientResponse:
        """Send a GET request. A failure raises OSError if a retry may help, and ValueError if not."""
        options = dict(self.kwargs)
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity", **headers}
        response = await (await self.set_session()).get(self.encode_url(url), **options)
        if response.ok:
            return response
        response.release()
        if response.status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
            raise FileNotFoundError(url)
        is_temporary = (
            response.status >= HTTPStatus.INTERNAL_SERVER_ERROR or response.status in _TEMPORARY_STATUSES
        )
        raise (OSError if is_temporary else ValueError)(f"HTTP {response.status} {response.reason}")


def web_filesystem(timeout: float) -> HTTPFileSystem:
    """Return a file system whose requests fail after `timeout` seconds of silence."""
    limits = aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout)
    return _WebFileSystem(client_kwargs={"timeout": limits, "trust_env": True, "read_bufsize": 1 << 20})


@cache
def _warn_of_ignored_ranges(server: str) -> None:
    """Warn, once for each server, that it sends whole files."""
    log.warning("%s ignores Range, so each read starts at the top of its file, which is slow", server)
