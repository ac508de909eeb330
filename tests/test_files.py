"""Atomic writes."""

import json

import pytest

from tradesim import InputError
from tradesim.files import atomic, write_bytes, write_json


def test_a_reader_sees_the_old_file_until_the_new_one_is_whole(tmp_path):
    path = tmp_path / "new" / "file"
    write_bytes(path, b"old")
    with atomic(path) as scratch:
        scratch.write_bytes(b"new")
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert list(path.parent.iterdir()) == [path]


def test_an_interrupted_write_leaves_the_old_file_and_no_litter(tmp_path):
    def interrupted():
        with atomic(path) as scratch:
            scratch.write_bytes(b"ne")
            raise KeyboardInterrupt

    write_bytes(path := tmp_path / "file", b"old")
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("name", ["file/below", "folder"])
def test_a_path_that_cannot_be_written_is_named(tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    with pytest.raises(InputError, match=f"Cannot write .*{name.rpartition('/')[2]}"):
        write_bytes(tmp_path / name, b"")


def test_json_is_strict(tmp_path):
    write_json(path := tmp_path / "a.json", {"sharpe": None})
    with pytest.raises(ValueError, match="not JSON compliant"):
        write_json(path, {"sharpe": float("nan")})
    assert json.loads(path.read_text()) == {"sharpe": None}
