"""Group a tar's members into samples, map their fields, and say what is wrong with any."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from data_tools.adopt.tars import DamagedTar, KeyEnd, Member, detect_key_end, members
from data_tools.errors import BadSample, UserError, placed
from data_tools.media import pictures, videos
from data_tools.shards import mapping
from data_tools.shards.mapping import Roles, role_finder
from data_tools.storage.checksums import Checksummed
from data_tools.util.files import check_nesting
from data_tools.util.parallel import tick

log = logging.getLogger(__name__)

_PROBED_MEMBERS, _PROBED_BYTES = 512, 64 << 20


class Stored(NamedTuple):
    offset: int
    size: int
    crc: int
    # The offset, size and CRC of its header after the first block, unless one block before `offset` is all.
    header: tuple[int, int, int] | None
    # Kept only if a field comes from it.
    payload: bytes
    problem: str


class ForeignSample(NamedTuple):
    key: str
    members: dict[str, Stored]
    roles: Roles
    fields: dict[str, Any]


@dataclass(frozen=True)
class Reading:
    """How to read a set of tars."""

    mapping: dict[str, str]
    key_end: KeyEnd
    # What every sample must have. "frames" is also met by a video.
    required: tuple[str, ...]

    @classmethod
    def detect(
        cls,
        first: Checksummed,
        origin: object,
        fields: Iterable[str],
        optional: Sequence[str],
        key_end: KeyEnd | None,
    ) -> "Reading":
        """What the user maps is required, and so is what most of the first samples have."""
        chosen, paths = mapping.assignments(fields), []
        with suppress(DamagedTar):  # It is reported when the tar is read in full.
            for member in islice(members(first, origin), _PROBED_MEMBERS):
                paths.append(member.path)
                if first.tell() > _PROBED_BYTES:
                    break
        asked, key_end = key_end, key_end or detect_key_end(paths)
        if not asked and key_end == KeyEnd.LAST_DOT:
            log.warning("%s: its keys have dots, so only a file's last dot ends one (see --key-ends)", origin)
        names: dict[str, list[str]] = {}
        for key, name in map(key_end.split, paths):
            names.setdefault(key, []).append(name)
        if chosen.get("frames"):
            chosen.setdefault("video", "")  # A video would otherwise take their place.
        full = {role: members for role, members in {**mapping.USUAL, **chosen}.items() if members}
        find = role_finder(full)
        has = Counter(role for one in names.values() for role in _present(find(tuple(one))))
        usual = {role for role in ("frames", "caption", "label") if 2 * has[role] >= len(names) > 0}
        return cls(full, key_end, tuple(sorted((usual | (chosen.keys() & full.keys())) - set(optional))))

    def samples(self, file: Checksummed, origin: object) -> Iterator[ForeignSample | BadSample]:
        """Members of a sample need not be neighbours, as they are not when `tar` is given a folder."""
        find = role_finder(self.mapping)
        by_path: dict[str, Stored] = {}
        by_key: dict[str, dict[str, Stored]] = {}
        try:
            for member in members(file, origin):
                tick(0)
                key, name = self.key_end.split(member.path)
                if name:
                    stored = self._store(member, find((name,)), by_path)
                    by_key.setdefault(key, {})[name] = by_path[member.path] = stored
        except DamagedTar as error:
            by_key = dict(islice(by_key.items(), max(0, len(by_key) - 1)))  # The last may have lost members.
            yield BadSample(str(error))
        for key, found in by_key.items():
            try:
                with placed(f"{origin}, key {key}"):
                    yield self._sample(key, found, find(tuple(found)))
            except UserError as error:
                yield BadSample(str(error))

    def _store(self, member: Member, alone: Roles, earlier: dict[str, Stored]) -> Stored:
        problem = "comes twice, so its key is a duplicate" if member.path in earlier else member.problem
        rest = member.long_header
        header = (member.offset - len(rest), len(rest), crc32(rest)) if rest or member.link else None
        if member.link and not problem:
            if member.link in earlier:
                return earlier[member.link]._replace(header=header)
            problem = f"is a link to {member.link}, which is not among the samples"
        try:
            if not problem and (alone.video or alone.frames or alone.masks):
                (videos if alone.video else pictures).checked(member.payload)
        except BadSample as error:
            problem = f"is unusable: {error}"
        kept = member.payload if alone.sources else b""
        return Stored(member.offset, len(member.payload), crc32(member.payload), header, kept, problem)

    def _sample(self, key: str, found: dict[str, Stored], roles: Roles) -> ForeignSample:
        for name, stored in found.items():
            if stored.problem:
                raise BadSample(f"its {name} member {stored.problem}")
        fields = roles.fields(lambda name: found[name].payload)
        check_nesting(fields, "its JSON")
        has = _present(roles) - {field for field, _, _ in roles.sources if field != "json"}
        has |= {name for name, value in fields.items() if value not in ("", None)}
        for role in self.required:
            if role not in has:
                raise BadSample(
                    f"has no {role}, only {list(found)}; if some have none, pass --optional {role}"
                )
        return ForeignSample(key, found, roles, {"id": key, **fields})


def _present(roles: Roles) -> set[str]:
    media = {"frames": roles.frames or roles.video, "masks": roles.masks, "video": roles.video}
    return {role for role, found in media.items() if found} | {field for field, _, _ in roles.sources}
