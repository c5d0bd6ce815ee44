"""Ctrl-C, in a process of its own, at moments that the test picks."""

import json
import subprocess
import sys

import pytest

# Sends itself Ctrl-C at the first audit event that fits, from a finalizer, where Python would print it and go on.
PROGRAM = """
import signal, sys
from moeplan.__main__ import run

class Interrupt:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

def hook(event, arguments, wanted=sys.argv.pop(1), text=sys.argv.pop(1), sent=[]):
    if event == wanted and text in str(arguments) and not sent:
        sent.append(True)
        Interrupt()

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(hook)
run()
"""


@pytest.mark.parametrize(
    ("event", "text", "is_replaced"),
    [("import", "click", False), ("import", "numpy", False), ("open", "loads.json", False), ("os.rename", "", True)],
)
def test_it_says_truly_which_files_are_there(cli, tmp_path, event, text, is_replaced):
    (tmp_path / "loads.json").write_text("[[9, 1, 4, 4]]")
    options = ["place", tmp_path / "loads.json", "--time-limit", "0", "--out", tmp_path / "out", "--gpus"]
    cli(*options, "2")
    ended = subprocess.run(
        [sys.executable, "-B", "-c", PROGRAM, event, text, *options, "4"], capture_output=True, text=True
    )
    said = "the new files were already written" if is_replaced else "earlier output is untouched"
    assert (ended.returncode, ended.stderr) == (130, f"Interrupted; {said}.\n")
    assert json.loads((tmp_path / "out/placement.json").read_text())["gpus"] == (4 if is_replaced else 2)
    assert not (tmp_path / "out/.moeplan-staging").exists()
