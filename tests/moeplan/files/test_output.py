import errno
import hashlib
import json
import os
import subprocess
import sys
import threading
from itertools import count, product
from pathlib import Path

import pytest

from costmodel.errors import InputError, InputWarning
from moeplan.files.output import LOCK, MANIFEST, STAGING, settle, write_files


def contents(out):
    files = (path for path in out.rglob("*") if path.is_file() and path.name not in (MANIFEST, LOCK))
    return {path.relative_to(out).as_posix(): path.read_text() for path in files}


def test_subfolders_and_scripts(tmp_path):
    write_files(tmp_path, "export", {"launch/run.sh": "a", "b.json": b"b"})
    assert contents(tmp_path) == {"launch/run.sh": "a", "b.json": "b"}
    assert [os.access(tmp_path / name, os.X_OK) for name in ("launch/run.sh", "b.json")] == [True, False]


def test_only_the_same_commands_unchanged_files_are_removed(tmp_path):
    write_files(tmp_path, "optimize", {"old/stale": "1", "edited": "1", "input": "1"})
    write_files(tmp_path, "place", {"other": "1"})
    (tmp_path / "edited").write_text("mine")
    with pytest.warns(InputWarning, match="edited is from an earlier run"):
        write_files(tmp_path, "optimize", {"new": "2"}, inputs=[tmp_path / "input"])
    assert contents(tmp_path) == {"edited": "mine", "input": "1", "other": "1", "new": "2"}
    assert not (tmp_path / "old").exists()


def test_an_edited_output_is_kept_when_it_is_replaced(tmp_path):
    write_files(tmp_path, "export", {"a.yaml": "1", "b.yaml": "1"})
    for version in "23":
        (tmp_path / "a.yaml").write_text(f"before {version}")
        with pytest.warns(InputWarning, match=r"kept as a\.yaml\.edited"):
            write_files(tmp_path, "export", {"a.yaml": version, "b.yaml": version})
    kept = {"a.yaml.edited": "before 2", "a.yaml.edited-2": "before 3"}
    assert contents(tmp_path) == {"a.yaml": "3", "b.yaml": "3"} | kept


def test_every_replaced_input_is_kept(tmp_path):
    for version in "1233":
        write_files(tmp_path, "optimize", {"plan.json": version}, inputs=[tmp_path / "plan.json"])
    assert contents(tmp_path) == {"plan.previous.json": "1", "plan.previous-2.json": "2", "plan.json": "3"}


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize(("step", "call"), [*product(["write_bytes"], range(3)), *product(["replace"], range(7))])
def test_a_failure_at_any_step_leaves_earlier_output_whole(tmp_path, monkeypatch, fault, step, call):
    write_files(tmp_path, "optimize", {"a": "old", "stale": "old"})
    before = contents(tmp_path), (tmp_path / MANIFEST).read_text()
    real = getattr(Path, step)
    calls = count()

    def failing(*args):
        if next(calls) == call:
            raise fault
        return real(*args)

    monkeypatch.setattr(Path, step, failing)
    with pytest.raises(InputError if isinstance(fault, OSError) else KeyboardInterrupt):
        write_files(tmp_path, "optimize", {"a": "new", "sub/b": "new"})
    assert (contents(tmp_path), (tmp_path / MANIFEST).read_text()) == before


KILLED = """
import itertools, os, pathlib, sys
from moeplan.files.output import write_files
real, calls = pathlib.Path.replace, itertools.count()
pathlib.Path.replace = lambda *paths: os._exit(9) if next(calls) == int(sys.argv[2]) else real(*paths)
write_files(pathlib.Path(sys.argv[1]), "optimize", {"placement": "new", "sub/more": "new", "plan": "new"})
"""


@pytest.mark.parametrize("renames", range(9))
def test_a_kill_between_renames_mixes_no_runs_and_is_undone(tmp_path, renames):
    old = {"placement": "old", "stale": "old", "plan": "old"}
    write_files(tmp_path, "optimize", old)
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path, str(renames)]).returncode == 9
    left = {name: text for name, text in contents(tmp_path).items() if not name.startswith(STAGING)}
    assert len(set(left.values())) <= 1
    assert "plan" not in left or len(left) == 3
    if renames % 2:
        settle(tmp_path)
    else:
        write_files(tmp_path, "report", {})
    assert contents(tmp_path) == old
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]


def test_a_second_run_waits_for_the_first(tmp_path, monkeypatch):
    second = threading.Thread(target=write_files, args=(tmp_path, "optimize", {"placement": "2", "plan": "2"}))
    real = Path.replace

    def overtaken(path, target):
        if target == tmp_path / "plan" and not second.ident:
            second.start()
            second.join(0.3)
        return real(path, target)

    monkeypatch.setattr(Path, "replace", overtaken)
    write_files(tmp_path, "optimize", {"placement": "1", "extra": "1", "plan": "1"})
    second.join()
    assert contents(tmp_path) == {"placement": "2", "plan": "2"}


def test_nothing_outside_the_folder_is_touched(tmp_path):
    out, outside = tmp_path / "out", tmp_path / "outside"
    out.mkdir()
    outside.write_text("x")
    (out / "link").symlink_to(tmp_path)
    entry = {"command": "place", "sha256": hashlib.sha256(b"x").hexdigest()}
    (out / MANIFEST).write_text(
        json.dumps({"files": dict.fromkeys(["../outside", str(outside), "link/outside"], entry)})
    )
    write_files(out, "place", {"a": "1"})
    with pytest.raises(InputError, match="would lie outside"):
        write_files(out, "place", {"link/outside": "y"})
    assert outside.read_text() == "x"


def test_a_damaged_manifest_removes_nothing(tmp_path):
    write_files(tmp_path, "place", {"a": "1"})
    (tmp_path / MANIFEST).write_text("[")
    write_files(tmp_path, "place", {"b": "2"})
    assert contents(tmp_path) == {"a": "1", "b": "2"}


def test_something_in_the_way(tmp_path):
    write_files(tmp_path, "place", {"sub/a": "1"})
    with pytest.raises(InputError, match="is a file"):
        write_files(tmp_path / "sub/a", "place", {"b": "2"})
    with pytest.raises(InputError, match="is a folder"):
        write_files(tmp_path, "place", {"sub": "2"})


def planned_and_exported(out):
    write_files(out, "optimize", {"placement-decode.json": "old", "plan.json": "old"})
    write_files(out, "export", {"launch/node.sh": "old", "launch/router.sh": "old"})
    write_files(out, "replay", {"replay.json": "old"})
    write_files(out, "calibrate", {"calibration.json": "mine"})
    (out / "launch/router.sh").write_text("edited")
    (out / "launch/hosts.txt").write_text("mine")
    return contents(out)


def test_a_new_plan_sets_the_old_one_aside_with_all_that_was_made_from_it(tmp_path):
    for folder in ("previous", "previous-2"):
        old = planned_and_exported(tmp_path)
        with pytest.warns(InputWarning, match=f"now in .*{folder}"):
            write_files(tmp_path, "optimize", {"plan.json": "new"})
        moved = {name: text for name, text in old.items() if not name.startswith(("previous", "calibration"))}
        assert contents(tmp_path / folder) == moved
        assert not (tmp_path / "launch").exists()
    left = {name: text for name, text in contents(tmp_path).items() if "/" not in name}
    assert left == {"plan.json": "new", "calibration.json": "mine"}


def test_the_same_plan_or_one_that_nothing_was_made_from_moves_nothing(tmp_path):
    old = planned_and_exported(tmp_path / "same")
    write_files(tmp_path / "same", "optimize", {"placement-decode.json": "old", "plan.json": "old"})
    assert contents(tmp_path / "same") == old
    (tmp_path / "launch").mkdir()
    (tmp_path / "launch/robot.xml").write_text("another program's")
    write_files(tmp_path, "optimize", {"plan.json": "new"})
    assert not (tmp_path / "previous").exists()


def test_a_plan_replaces_a_schedule_but_its_inputs_stay(tmp_path):
    write_files(tmp_path, "schedule", {"plan.json": "old", "schedule.json": "old"})
    write_files(tmp_path, "export", {"launch/node.sh": "old"})
    (tmp_path / "launch/loads.pt").write_text("recorded")
    with pytest.warns(InputWarning, match="previous"):
        write_files(tmp_path, "optimize", {"plan.json": "new"}, [tmp_path / "launch/loads.pt", tmp_path / "plan.json"])
    assert contents(tmp_path) == {
        **{"plan.json": "new", "plan.previous.json": "old", "launch/loads.pt": "recorded"},
        **{"previous/plan.json": "old", "previous/schedule.json": "old", "previous/launch/node.sh": "old"},
    }


@pytest.mark.parametrize("renames", range(10))
def test_a_kill_while_a_plan_is_set_aside_is_undone(tmp_path, renames):
    old = planned_and_exported(tmp_path)
    program = KILLED.replace('"plan"', '"plan.json"')
    assert subprocess.run([sys.executable, "-c", program, tmp_path, str(renames)]).returncode == 9
    settle(tmp_path)
    assert contents(tmp_path) == old
    assert not (tmp_path / "previous").exists()
