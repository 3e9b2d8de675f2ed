"""Group a tar's members into samples, read their fields, and report the unusable ones."""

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
from data_tools.media import animations, pictures, videos
from data_tools.shards import mapping
from data_tools.shards.mapping import Roles, role_finder
from data_tools.storage.checksums import Checksummed
from data_tools.util.files import check_nesting
from data_tools.util.parallel import tick

log = logging.getLogger(__name__)

# How much of the first tar is read to detect the format.
_PROBED_MEMBERS, _PROBED_BYTES = 512, 64 << 20


class CheckedMember(NamedTuple):
    """A member that has been read and checked: where it lies in the tar, and what is wrong with it."""

    offset: int
    size: int
    crc: int
    # The offset, size and CRC of its header's blocks after the first. None for a usual one-block header.
    header: tuple[int, int, int] | None
    # Empty unless a field is read from it.
    payload: bytes
    problem: str


class TarSample(NamedTuple):
    """One sample of an existing tar: its members by name, the role of each, and its fields."""

    key: str
    members: dict[str, CheckedMember]
    roles: Roles
    fields: dict[str, Any]


@dataclass(frozen=True)
class TarFormat:
    """How the members of a set of tars make up samples."""

    # Which members give the frames, the caption and so on.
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
    ) -> "TarFormat":
        """Work out the format from the first members of the first tar.

        A field is required if the user maps it, or if at least half of the first samples have it.

        Args:
            first: The first tar, open at its start.
            origin: That tar's name, for messages.
            fields: The user's `NAME=MEMBER` assignments.
            optional: Fields that a sample may lack.
            key_end: Which dot ends a key, or None to detect it.
        """
        chosen = mapping.assignments(fields)
        paths = []
        moving: Counter[str] = Counter()
        with suppress(DamagedTar):  # It is reported when the tar is read in full.
            for member in islice(members(first, origin), _PROBED_MEMBERS):
                paths.append(member.path)
                if videos.extension_of(member.payload):
                    moving[member.path.rpartition(".")[2].lower()] += 1
                if first.tell() > _PROBED_BYTES:
                    break
        if not key_end:
            key_end = detect_key_end(paths)
            if key_end == KeyEnd.LAST_DOT:
                log.warning(
                    "%s: its keys have dots, so only a file's last dot ends one (see --key-ends)", origin
                )
        names: dict[str, list[str]] = {}
        for key, name in map(key_end.split, paths):
            names.setdefault(key, []).append(name)
        if chosen.get("frames"):
            chosen.setdefault("video", "")  # A video would otherwise take their place.
        usual_mapping = dict(mapping.USUAL)
        for extension in animations.EXTENSIONS:  # Animations are videos where most samples have one.
            if 2 * moving[extension] > len(names):
                usual_mapping["video"] += f";{extension};*.{extension}"
        full = {role: members for role, members in {**usual_mapping, **chosen}.items() if members}
        find_roles = role_finder(full)
        counts = Counter(role for sample in names.values() for role in _present(find_roles(tuple(sample))))
        usual = {role for role in ("frames", "caption", "label") if 2 * counts[role] >= len(names) > 0}
        required = (usual | (chosen.keys() & full.keys())) - set(optional)
        return cls(full, key_end, tuple(sorted(required)))

    def samples(self, file: Checksummed, origin: object) -> Iterator[TarSample | BadSample]:
        """Read a whole tar, and yield each sample, or the error that makes it unusable.

        A sample's members need not be neighbours, as they are not when `tar` is given a folder.
        """
        find_roles = role_finder(self.mapping)
        by_path: dict[str, CheckedMember] = {}
        by_key: dict[str, dict[str, CheckedMember]] = {}
        try:
            for member in members(file, origin):
                tick(0)
                key, name = self.key_end.split(member.path)
                if name:
                    stored = self._store(member, find_roles((name,)), by_path)
                    by_key.setdefault(key, {})[name] = by_path[member.path] = stored
        except DamagedTar as error:
            by_key = dict(islice(by_key.items(), max(0, len(by_key) - 1)))  # The last may have lost members.
            yield BadSample(str(error))
        for key, found in by_key.items():
            try:
                with placed(f"{origin}, key {key}"):
                    yield self._sample(key, found, find_roles(tuple(found)))
            except UserError as error:
                yield BadSample(str(error))

    def _store(self, member: Member, role: Roles, earlier: dict[str, CheckedMember]) -> CheckedMember:
        """Check one member and note where it lies. A hard link takes the place of the file that it names."""
        problem = "comes twice, so its key is a duplicate" if member.path in earlier else member.problem
        rest = member.long_header
        header = (member.offset - len(rest), len(rest), crc32(rest)) if rest or member.link else None
        if member.link and not problem:
            if member.link in earlier:
                return earlier[member.link]._replace(header=header)
            problem = f"is a link to {member.link}, which is not among the samples"
        try:
            if not problem and (role.video or role.frames or role.masks):
                (videos if role.video else pictures).checked(member.payload)
        except BadSample as error:
            problem = f"is unusable: {error}"
        kept = member.payload if role.sources else b""
        return CheckedMember(member.offset, len(member.payload), crc32(member.payload), header, kept, problem)

    def _sample(self, key: str, found: dict[str, CheckedMember], roles: Roles) -> TarSample:
        """Build a sample from its members, or raise `BadSample` if one is unusable or a field is missing."""
        for name, stored in found.items():
            if stored.problem:
                raise BadSample(f"its {name} member {stored.problem}")
        fields = roles.fields(lambda name: found[name].payload)
        check_nesting(fields, "its JSON")
        present = _present(roles) - {field for field, _, _ in roles.sources if field != "json"}
        present |= {name for name, value in fields.items() if value not in ("", None)}
        for role in self.required:
            if role not in present:
                raise BadSample(
                    f"has no {role}, only {list(found)}; if some have none, pass --optional {role}"
                )
        return TarSample(key, found, roles, {"id": key, **fields})


def _present(roles: Roles) -> set[str]:
    """Return the kinds of media and the fields that a sample's members provide."""
    media = {"frames": roles.frames or roles.video, "masks": roles.masks, "video": roles.video}
    return {role for role, found in media.items() if found} | {field for field, _, _ in roles.sources}
