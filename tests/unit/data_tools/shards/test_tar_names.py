import tarfile

import pytest

from data_tools.shards.tar_names import name_in


@pytest.mark.parametrize("kind", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("name", ["0001.jpg", "é/ü.jpg", "k" * 96 + ".jpg", "folder/" * 20 + "a.jpg"])
def test_a_name_reads_back_unless_its_header_is_damaged(kind, name):
    member = tarfile.TarInfo(name)
    member.mtime = 1.5 if kind == tarfile.PAX_FORMAT else 1
    header = member.tobuf(kind, "utf-8")
    assert name_in(header) == name
    assert name_in(header[:-512] + b"!" + header[-511:]) is None
