"""`objects://`: a store with S3's ways, in one local folder. It is quick enough for hundreds of kills."""

import uuid
from pathlib import Path
from urllib.parse import quote, unquote

from fsspec import AbstractFileSystem


class ObjectStore(AbstractFileSystem):
    """Keys are flat, a folder is only a prefix, and an object appears whole. They are kept in `./objects`."""

    protocol = "objects"

    def _file(self, path):
        return Path("objects", quote(self._strip_protocol(path), safe=""))

    def ls(self, path, detail=True, **_):
        prefix = f"{self._strip_protocol(path)}/"
        keys = (unquote(file.name) for file in Path("objects").glob("[!.]*"))
        names = {
            prefix + key.removeprefix(prefix).partition("/")[0] for key in keys if key.startswith(prefix)
        }
        return [self.info(name) if detail else name for name in sorted(names)]

    def info(self, path, **_):
        name = self._strip_protocol(path)
        if self._file(path).exists():
            return {"name": name, "type": "file", "size": self._file(path).stat().st_size}
        if self.ls(path, detail=False):
            return {"name": name, "type": "directory", "size": 0}
        raise FileNotFoundError(path)

    def cat_file(self, path, start=None, end=None, **_):
        return self._file(path).read_bytes()[start:end]

    def pipe_file(self, path, value, **_):
        partial = Path("objects", f".{uuid.uuid4().hex}")
        partial.write_bytes(value)
        partial.replace(self._file(path))

    def put_file(self, lpath, rpath, **_):
        self.pipe_file(rpath, Path(lpath).read_bytes())

    def cp_file(self, path1, path2, **_):
        self.pipe_file(path2, self.cat_file(path1))

    def rm_file(self, path):
        self._file(path).unlink()
