"""Every random draw in a run starts from a seed derived here, never from a generator's history."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """Hash a run's seed and whatever identifies a draw, such as a step, into a 63-bit seed."""
    digest = hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
