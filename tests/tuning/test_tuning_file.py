"""The tuning file."""

import dataclasses
import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

import vkgemm as vg
from tests.support.tuning_script import (
    ENTRY,
    VERSION_1,
    W,
    X,
    assert_linear_works,
    file,
    script,
    three,
    tune,
)
from vkgemm._cache import store

__all__ = ["file", "script", "three"]  # fixtures


def test_version_1_is_read_and_other_profiles_are_kept_whole(device, file, monkeypatch):
    (profile,) = json.loads(VERSION_1.read_text())["profiles"]
    file.parent.mkdir()
    file.write_bytes(VERSION_1.read_bytes())
    fields = {key: profile[key] for key in ("driver", "subgroup_size", "max_shared_memory")}
    caps = dataclasses.replace(device.caps, name=profile["device"], disabled=(), **fields)
    monkeypatch.setattr(store, "shader_hash", lambda: profile["shaders"])
    assert store.load(caps) == {key: entry["candidate"] for key, entry in profile["choices"].items()}
    for other in (dataclasses.replace(caps, name="another"), dataclasses.replace(caps, driver="another"), caps):
        if other is caps:
            monkeypatch.setattr(store, "shader_hash", lambda: "another")
        assert (bool(store.load(other)), store.save(other, "a problem", ENTRY)) == (other is caps, [])
    profiles = json.loads(file.read_text())["profiles"]
    assert (profiles[0], len(profiles)) == (profile, 4)


@pytest.mark.parametrize(
    "content",
    [b'{"format_version": 1, "prof', b"\xff\x00\xfe", b"[]", b"[" * 100_000, b'{"format_version": 1, "profiles": [3]}'],
    ids=["cut off", "binary", "a list", "deep", "bad profile"],
)
def test_a_corrupt_file_is_set_aside(device, script, file, content):
    file.parent.mkdir()
    file.write_bytes(content)
    assert store.load(device.caps) == {}
    with pytest.warns(RuntimeWarning, match="corrupt, and has been moved"):
        tune()
    assert [path.read_bytes() for path in file.parent.glob("*.corrupt-*")] == [content]
    assert store.load(device.caps) == device._tuned != {}


def test_an_empty_file_is_filled(device, script, file):
    file.parent.mkdir()
    file.touch()
    assert store.load(device.caps) == {}
    tune()
    assert store.load(device.caps) == device._tuned != {}


def test_edited_entries_do_no_harm(device):
    store.save(device.caps, vg.explain(vg.linear, X, W)._choice.key, ENTRY)
    store.save(device.caps, "a problem", [1])
    device._tuned = store.load(device.caps)
    assert (len(device._tuned), vg.explain(vg.linear, X, W)._choice.tuned) == (1, False)
    assert_linear_works(device)


def test_a_newer_file_is_left_alone(device, script, file):
    file.parent.mkdir()
    file.write_text('{"format_version": 2}')
    assert store.load(device.caps) == {}
    with pytest.warns(RuntimeWarning, match="a newer vkgemm wrote it"):
        assert tune()._choice.tuned
    assert file.read_text() == '{"format_version": 2}'


def test_a_read_only_cache_leaves_the_result_in_memory(device, script, file, monkeypatch):
    def read_only(*_):  # permissions would not stop root
        raise OSError(errno.EROFS, "Read-only file system")

    store.save(device.caps, "a problem", ENTRY)
    before = file.read_bytes()
    monkeypatch.setattr(os, "replace", read_only)
    with pytest.warns(RuntimeWarning, match="Read-only.*VKGEMM_CACHE_DIR"):
        assert tune()._choice.tuned
    assert (file.read_bytes(), list(file.parent.glob("*.tmp"))) == (before, [])
    assert_linear_works(device)


def test_a_cache_folder_that_cannot_be_made(device, file):
    file.parent.touch()
    assert store.load(device.caps) == {}
    assert "cannot save" in store.save(device.caps, "a problem", ENTRY)[0]


def test_a_held_lock_is_not_waited_for_without_end(device, file, monkeypatch):
    monkeypatch.setattr(store, "LOCK_WAIT_S", 0.05)
    file.parent.mkdir()
    with FileLock(f"{file}.lock"):
        assert "could not be acquired" in store.save(device.caps, "a problem", ENTRY)[0]
    assert store.save(device.caps, "a problem", ENTRY) == []


def test_two_processes_lose_nothing(device):
    writer = """if True:
        import json, sys
        from vkgemm._core.caps import Caps
        from vkgemm._cache import store
        store.LOCK_WAIT_S = 60
        print(flush=True)
        caps = Caps.from_json(json.loads(input()))
        for i in range(20):
            assert not store.save(caps, f"{sys.argv[1]} {i}", {"candidate": "a kernel"})
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": Path(vg.__file__).parents[1]}
    with (
        subprocess.Popen([sys.executable, "-c", writer, "first"], **pipes) as first,
        subprocess.Popen([sys.executable, "-c", writer, "second"], **pipes) as second,
    ):
        for process in (first, second):
            process.stdout.readline()
        for process in (first, second):
            print(json.dumps(device.caps.to_json()), file=process.stdin, flush=True)
    assert (first.returncode, second.returncode, len(store.load(device.caps))) == (0, 0, 40)
