"""Studies that outlive a worker, in a journal file and in PostgreSQL."""

import errno
import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import optuna
import pytest

from moeplan import InputError, InputWarning, Problem, optimize
from optimizer.storage import _backend, without_password

PROBLEM = {"slo": "20tps", "gpus": 226, "mode": "disaggregated"}

# After its first trial a worker says so, and waits for a line before it goes on.
WORKER = """
import json, sys, moeplan
def progress(done, limit, calls=[]):
    calls.append(done)
    if len(calls) == 1:
        print("paused", flush=True)
        sys.stdin.readline()
print(moeplan.optimize(moeplan.Problem(**json.loads(sys.argv[1])), progress=progress).tok_s)
"""


@pytest.fixture(params=["journal", "postgres"])
def storage(request, tmp_path):
    if request.param == "journal":
        return str(tmp_path / "study.journal")
    return os.environ.get("MOEPLAN_TEST_POSTGRES") or pytest.skip(
        "no server in MOEPLAN_TEST_POSTGRES; .ci/run starts one"
    )


def worker(**options):
    arguments = [sys.executable, "-c", WORKER, json.dumps(PROBLEM | options)]
    return subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_a_second_worker_finishes_what_a_killed_one_began(storage, tmp_path):
    shared = {"storage": storage, "study": uuid.uuid4().hex}

    def trials():
        return optuna.load_study(study_name=shared["study"], storage=_backend(storage)).trials

    with worker(**shared) as victim:
        assert victim.stdout.readline() == "paused\n"
        begun = [trial.params for trial in trials() if trial.state.is_finished()]
        with worker(**shared, seed=1) as survivor:
            first_line = survivor.stdout.readline()  # both are in the study now
            victim.send_signal(signal.SIGKILL)
            tok_s = float((first_line + survivor.communicate("\n")[0]).split()[-1])
    assert len(begun) == 1
    assert [trial.params for trial in trials()[:1]] == begun
    assert tok_s == pytest.approx(optimize(Problem(**PROBLEM)).tok_s, rel=0.01)

    finished = len(trials())
    resumed = optimize(Problem(**PROBLEM, **shared))
    assert len(trials()) == finished
    assert storage not in resumed.to_json()
    with pytest.raises(InputError, match="belongs to another problem"):
        optimize(Problem(**PROBLEM | {"gpus": 128}, **shared))


def test_a_study_resumes_after_a_release_has_changed_the_layouts(tmp_path, monkeypatch):
    shared = PROBLEM | {"storage": tmp_path / "study.journal", "study": "old"}
    optimize(Problem(**shared, trials=1))
    monkeypatch.setattr("optimizer.space.MAX_GPUS_PER_EXPERT", 0.2)
    resumed = optimize(Problem(**shared))
    assert resumed.trials > 1
    assert max(pool.gpus for pool in resumed.pools) <= 48


@pytest.mark.parametrize("tail", [b'{"op_code":6,"wor', b'{"op_code":6,"wor\n', b'{"op_code":6}', b"\0\0\0"])
def test_a_torn_last_line_is_dropped_even_under_a_running_worker(tmp_path, tail):
    path = tmp_path / "study.journal"
    study = optuna.create_study(study_name="s", storage=_backend(str(path)))
    for key in "ab":
        whole = path.read_bytes()
        path.write_bytes(whole + tail)
        with pytest.warns(InputWarning, match="dropped its last line"):
            study.set_user_attr(key, 1)
        assert path.read_bytes().startswith(whole)
        study = optuna.load_study(study_name="s", storage=_backend(str(path)))
    assert study.user_attrs == {"a": 1, "b": 1}


def test_a_password_is_never_shown(cli):
    url = "nosuchdatabase://me:hunter2@127.0.0.1/db"
    result = cli("optimize", "--slo", "20tps", "--gpus", 64, "--storage", url, status=2)
    assert "me:***@127.0.0.1" in result.output
    assert "hunter2" not in result.output + repr(Problem(**PROBLEM, storage=url))
    assert without_password("postgresql://me:p@ss/w@host/db") == "postgresql://me:***@host/db"
    assert without_password("postgresql://host/db?password=x&a=1") == "postgresql://host/db?password=***&a=1"


def test_a_file_that_is_no_journal_is_left_alone(cli):
    Path("notes.txt").write_text("my notes\n")
    assert "journal" in cli("optimize", "--slo", "20tps", "--gpus", 64, "--storage", "notes.txt", status=2).stderr
    assert Path("notes.txt").read_text() == "my notes\n"


def test_a_failed_write_of_a_journal_names_its_cause(cli, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("optuna.storages.journal.JournalFileBackend.append_logs", full_disk)
    said = cli("optimize", "--slo", "20tps", "--gpus", 64, "--storage", "study.journal", status=2).stderr
    assert "study.journal failed (No space left on device). Free some space" in said
