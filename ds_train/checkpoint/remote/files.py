"""Move a checkpoint's files to and from any fsspec store, several at a time."""

import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

from data_tools.errors import UserError
from data_tools.storage import waiting
from data_tools.storage.location import Location
from data_tools.storage.remote import Outage, RemoteOptions, Url
from data_tools.util.files import naming
from ds_train.util.byte_progress import advance, byte_progress

Item = TypeVar("Item")
Result = TypeVar("Result")

_PIECE_BYTES = 16 << 20
_DOWNLOAD_THREADS = 16
# What the various stores call the facts that change when a file is written again.
_STAMP_KEYS = ("size", "ETag", "etag", "LastModified", "last_modified", "updated", "mtime", "modify")


class RemotePath(Url):
    """A file or folder in a store, with what a checkpoint needs beyond a dataset's `Url`.

    fsspec's asynchronous stores are object stores, which have no folders and show a file only once it is
    whole. The others, such as SFTP or another disk, are taken to behave like a disk.
    """

    @classmethod
    def of(cls, place: Location, options: RemoteOptions | None = None) -> "RemotePath":
        """Address a URL, or a folder on this machine, through fsspec."""
        if isinstance(place, Path):
            return cls(f"file://{place}", options or RemoteOptions())
        return cls(place.text, options or place.options)

    def __truediv__(self, name: str) -> "RemotePath":
        return cast(RemotePath, super().__truediv__(name))

    @property
    def scratch(self) -> "RemotePath":
        """Where `put_whole` writes this file first, in a store that would show it half written."""
        return self / f"../.{self.name}.partial"

    def names(self) -> list[str]:
        """List the names in this folder, or none if it does not exist."""
        with suppress(FileNotFoundError):
            return [child.name for child in self.iterdir()]
        return []

    def read_bytes(self) -> bytes:
        """Download the whole file. For this one request, FTP's file system takes a path and no URL."""
        return self._call(lambda store: store.cat_file(store._strip_protocol(self._address)))

    def stamp(self) -> dict[str, Any]:
        """Return the file's `size`, and whatever else the store has that changes with its content."""
        facts = self._call(lambda store: store.info(self._address))
        return {key: facts[key] for key in _STAMP_KEYS if key in facts}

    def put(self, file: Path) -> None:
        """Upload a local file."""
        self._create(lambda store: store.put_file(str(file), self._address))

    def put_whole(self, file: Path) -> None:
        """Upload a local file, so that a reader finds either the old content or the new."""
        scratch = self.scratch

        def put(store: Any) -> None:
            if store.async_impl:
                store.put_file(str(file), self._address)
            else:
                store.put_file(str(file), scratch._address)
                store.mv(scratch._address, self._address)

        self._create(put)

    def write_whole(self, content: bytes) -> None:
        """Write a small file as `put_whole` does."""
        with tempfile.NamedTemporaryFile() as file:
            file.write(content)
            file.flush()
            self.put_whole(Path(file.name))

    def try_copy(self, source: "RemotePath") -> bool:
        """Have the store copy one of its own files here, and return whether it could."""
        try:
            self._create(lambda store: store.cp_file(source._address, self._address))
        except Outage:
            raise
        except (UserError, FileNotFoundError):
            return False
        return True

    def delete(self) -> None:
        """Delete the file, if it exists."""

        def delete(store: Any) -> None:
            if store.async_impl or store.isfile(self._address):  # FTP has no error for a missing file.
                store.rm_file(self._address)

        with suppress(FileNotFoundError):
            self._call(delete)

    def delete_if_empty(self) -> None:
        """Delete this folder, if the store has folders and nothing is left in it."""

        def delete(store: Any) -> None:
            if not store.async_impl and store.isdir(self._address) and not store.ls(self._address):
                store.rmdir(self._address)

        self._call(delete)

    def abort_uploads(self) -> None:
        """Drop the parts that killed uploads have left below this folder, which S3 hides but charges for."""

        def abort(store: Any) -> None:
            bucket, key, _ = store.split_path(self._address)
            found = store.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{key}/")
            for one in found.get("Uploads", []):
                store.call_s3(
                    "abort_multipart_upload", Bucket=bucket, Key=one["Key"], UploadId=one["UploadId"]
                )

        if self.protocol == "s3":
            with suppress(UserError, FileNotFoundError):  # It takes permissions of its own.
                replace(self, options=replace(self.options, patience_seconds=0))._call(abort)

    def _create(self, write: Callable[[Any], object]) -> None:
        """Call `write` with the file system, once this file's folder exists."""

        def create(store: Any) -> None:
            if not store.async_impl:  # In an object store, this would create a mistyped bucket.
                store.makedirs((self / "..")._address, exist_ok=True)
            write(store)

        self._call(create)


def in_parallel(action: Callable[[Item], Result], items: Iterable[Item], threads: int = 4) -> list[Result]:
    """Call `action` on each item from several threads. An error, or a request to give up, ends them all."""
    has_ended = threading.Event()

    def act(item: Item) -> Result:
        with waiting.giving_up_when(has_ended.is_set):
            return action(item)

    pool = ThreadPoolExecutor(threads, "store")
    try:
        futures = [pool.submit(act, item) for item in items]
        for future in futures:
            while not wait([future], waiting.POLL_SECONDS).done:
                waiting.check()
            future.result()
        return [future.result() for future in futures]
    finally:
        has_ended.set()
        pool.shutdown(cancel_futures=True)


def download(
    source: RemotePath, sizes: Mapping[str, int], folder: Path, on_progress: Callable[[], None] = lambda: None
) -> None:
    """Download files in pieces, so that one large file uses many connections and a failure repeats little.

    Args:
        source: The folder in the store.
        sizes: The size of each file, by its path within `source`.
        folder: Gets the files, under the same paths.
        on_progress: Is called after each piece.
    """
    for name in sizes:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"")

    def fetch(piece: tuple[str, int]) -> None:
        name, start = piece
        data = (source / name).read_range(start, min(sizes[name], start + _PIECE_BYTES))
        with naming(folder / name), (folder / name).open("r+b") as file:
            file.seek(start)
            file.write(data)
        advance(len(data))
        on_progress()

    pieces = [(name, start) for name, size in sizes.items() for start in range(0, size, _PIECE_BYTES)]
    with byte_progress(f"downloading {source}", sum(sizes.values())):
        in_parallel(fetch, pieces, _DOWNLOAD_THREADS)
