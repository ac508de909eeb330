"""Atomic writes."""

import errno
import json
import os
import subprocess
import sys

import pytest

from tradesim import InputError
from tradesim.files import atomic, together, write_bytes, write_json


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


def test_files_written_together_are_all_old_or_all_new(tmp_path):
    def write(content, fail=False):
        with together(tmp_path, ["a", "b", "c"]) as scratches:
            for scratch in scratches[: len(content)]:
                scratch.write_bytes(content)
            if fail:
                raise OSError(errno.ENOSPC, "No space left on device")

    write(b"old")
    with pytest.raises(InputError, match="No space"):
        write(b"n", fail=True)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == dict.fromkeys("abc", b"old")
    write(b"ne")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == dict.fromkeys("ab", b"ne")


def test_the_next_write_clears_what_a_killed_writer_left_and_no_more(tmp_path):
    script = "import os, pathlib, sys; from tradesim.files import atomic\n"
    script += "with atomic(pathlib.Path(sys.argv[1])) as scratch: scratch.touch(); os._exit(1)"
    subprocess.run([sys.executable, "-c", script, tmp_path / "killed"])
    assert len(list(tmp_path.iterdir())) == 1
    (tmp_path / ".notes.partial").touch()
    with atomic(tmp_path / "slow") as scratch:
        scratch.touch()
        write_bytes(tmp_path / "file", b"")
    assert {path.name for path in tmp_path.iterdir()} == {".notes.partial", "file", "slow"}


@pytest.mark.skipif(os.name != "posix", reason="Windows cannot sync a folder")
def test_the_folder_is_synced_after_the_rename(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, (tmp_path / "a").exists())))
    write_bytes(tmp_path / "a", b"")
    assert synced == [((tmp_path / "a").stat().st_ino, False), (tmp_path.stat().st_ino, True)]
