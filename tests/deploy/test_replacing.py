import errno
from pathlib import Path

import pytest

from specpriv_jax import SpecprivError
from specpriv_jax.deploy import replacing

OLD = {"client": {"a": b"1", "left over": b"1"}, "server": {"b": b"1"}}
NEW = {"client": {"a": b"2"}, "server": {"b": b"2", "more/c": b"2"}}


def replace(folder, contents):
    replacing.replace_folders(folder, contents, is_ours=lambda name: name == "left over")


def contents_of(folder):
    return {
        p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()
    }


def test_leftovers_go_and_the_users_files_stay(tmp_path):
    replace(tmp_path, OLD)
    (tmp_path / "server/key.pem").write_bytes(b"mine")
    replace(tmp_path, NEW)
    expected = {
        "client/a": b"2",
        "server/b": b"2",
        "server/more/c": b"2",
        "server/key.pem": b"mine",
    }
    assert contents_of(tmp_path) == expected


@pytest.mark.parametrize(("operation", "failing"), [("replace", 1), ("replace", 3), ("rename", 4)])
def test_a_failure_leaves_the_old_folders_and_a_retry_works(
    tmp_path, monkeypatch, operation, failing
):
    replace(tmp_path, OLD)
    before, real, calls = contents_of(tmp_path), getattr(Path, operation), []

    def flaky(source, target):
        calls.append(source)
        if len(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(source, target)

    monkeypatch.setattr(Path, operation, flaky)
    with pytest.raises(SpecprivError, match="No space left"):
        replace(tmp_path, NEW)
    assert contents_of(tmp_path) == before
    replace(tmp_path, NEW)
    assert (tmp_path / "server/b").read_bytes() == b"2"
