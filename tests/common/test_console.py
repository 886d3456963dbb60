import errno
import io
import os

import pytest

from specpriv_jax import SpecprivError
from specpriv_jax.common import console, files


def test_escape_codes_are_spelled_out(capsys):
    console.say("\x1b[31mdog\x9b\r\u202e")
    console.show("a\t猫\n\x07")
    assert capsys.readouterr() == ("a\t猫\n\\x07\n", "\\x1b[31mdog\\x9b\\r\\u202e\n")


def test_a_narrow_console_gets_what_it_can_show():
    stream = io.TextIOWrapper(io.BytesIO(), "cp1252", newline="")
    console.show("café я \udcff", stream)
    assert stream.buffer.getvalue() == b"caf\xe9 \\u044f \\udcff\n"


def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / ("a" * 255)
    files.write_bytes(path, b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SpecprivError, match=r"No space left on device\. Make room"):
        files.write_bytes(path, b"new")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
