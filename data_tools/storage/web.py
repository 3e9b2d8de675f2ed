"""fsspec's HTTP file system, mended: it takes a whole file for a range, and an outage for a missing file."""

import logging
from functools import cache
from http import HTTPStatus
from typing import Any

import aiohttp
from fsspec.implementations.http import HTTPFileSystem

log = logging.getLogger(__name__)

_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_EARLY, HTTPStatus.TOO_MANY_REQUESTS)


class _WebFileSystem(HTTPFileSystem):
    async def _cat_file(self, url: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        if start is None or end is None:
            async with await self._request(url, {}) as response:
                return await response.read()
        async with await self._request(url, {"Range": f"bytes={start}-{end - 1}"}) as response:
            if response.status == HTTPStatus.PARTIAL_CONTENT:
                if not (given := response.headers.get("Content-Range", "")).startswith(f"bytes {start}-"):
                    raise OSError(f"asked for bytes from {start}, and got {given!r}")
                return await response.read()
            for left in range(start, 0, -(1 << 20)):
                await response.content.readexactly(min(left, 1 << 20))
            data = await response.content.readexactly(end - start)
            _warn_of_ignored_ranges(str(response.url.origin()))
            return data

    async def _info(self, url: str, **_: Any) -> dict[str, Any]:
        # Not HEAD, which signed URLs refuse.
        async with await self._request(url, {"Range": "bytes=0-0"}) as response:
            size = response.content_length
            if response.status == HTTPStatus.PARTIAL_CONTENT:
                size = int(response.headers["Content-Range"].rpartition("/")[2])
            elif size is None:
                size = sum([len(chunk) async for chunk in response.content.iter_any()])
            return {"name": url, "type": "file", "size": size}

    async def _request(self, url: str, headers: dict[str, str]) -> aiohttp.ClientResponse:
        options = dict(self.kwargs)
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity", **headers}
        response = await (await self.set_session()).get(self.encode_url(url), **options)
        if response.ok:
            return response
        response.release()
        if response.status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
            raise FileNotFoundError(url)
        may_pass = response.status >= HTTPStatus.INTERNAL_SERVER_ERROR or response.status in _PASSING
        raise (OSError if may_pass else ValueError)(f"HTTP {response.status} {response.reason}")


def web_filesystem(timeout: float) -> HTTPFileSystem:
    limits = aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout)
    return _WebFileSystem(client_kwargs={"timeout": limits, "trust_env": True, "read_bufsize": 1 << 20})


@cache
def _warn_of_ignored_ranges(server: str) -> None:
    log.warning("%s ignores Range, so each read starts at the top of its file, which is slow", server)
