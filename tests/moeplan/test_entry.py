"""Starting moeplan: the command, `python -m`, and the import."""

import os
import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

import moeplan
from moeplan.cli import COMMANDS, main


def python(*arguments, cwd):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(cli, command):
    assert f"moeplan {command}" in cli(command, "--help").stdout.partition("Example")[2]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_each_option_once_and_starts_a_long_list_with_five(cli, command):
    options = [param for param in main.get_command(None, command).params if isinstance(param, click.Option)]
    sections = cli(command, "--help").stdout.split("\n\n")
    listed = [re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE) for text in sections if text[0] != " "]
    shown = [option.opts[0] for option in options if not option.hidden]
    assert sorted(flag for flags in listed for flag in flags) == sorted([*shown, "--help"])
    if len(shown) > 5:
        assert len(listed[1]) == 5
        assert max(map(len, listed)) <= 16


@pytest.mark.parametrize(
    ("command", "flag"), [("audit", "--demand"), ("schedule", "--gpus"), ("tune", "--attention-ffn")]
)
def test_help_leaves_out_what_a_command_has_no_use_for(cli, command, flag):
    assert f"\n  {flag} " in cli("optimize", "--help").stdout
    assert f"\n  {flag} " not in cli(command, "--help").stdout


def test_the_list_of_commands_cuts_no_description_off(cli):
    listed = cli("--help").stdout
    for command in COMMANDS:
        assert main.get_command(None, command).help.splitlines()[0] in listed


def test_help_imports_nothing_heavy(tmp_path):
    imported = python("-X", "importtime", "-m", "moeplan", "--help", cwd=tmp_path).stderr
    assert "click" in imported
    assert not re.findall(r"\b(numpy|pydantic|polars|optuna|ortools|plotly)\b", imported)


def test_the_first_command_imports_no_slow_library(tmp_path):
    imported = python("-X", "importtime", "-m", "moeplan", "optimize", "--slo=20tps", "--gpus=226", cwd=tmp_path).stderr
    assert "numpy" in imported
    assert not re.findall(r"\b(pandas|polars|ortools|optuna|numba)\b", imported)


@pytest.mark.parametrize("name", ["optimizer", "constraints"])
def test_a_users_own_module_spares_the_command_and_is_named_on_import(tmp_path, name):
    (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module ran')")
    assert "tok/s" in python("-m", "moeplan", "estimate", "--gpus", "32", "--batch-per-gpu", "8", cwd=tmp_path).stdout
    assert f"{name}.py hides moeplan's own package" in python("-c", "import moeplan", cwd=tmp_path).stderr


def with_streams(*arguments, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run([sys.executable, "-m", "moeplan", *arguments], text=True, **streams)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no device that is always full")
@pytest.mark.parametrize("arguments", [["--help"], ["list", "--help"], ["list", "gpus", "--json"]])
def test_a_full_or_closed_output_gives_no_traceback(arguments):
    with Path("/dev/full").open("w") as full:
        result = with_streams(*arguments, stdout=full)
        assert with_streams(*arguments, stdout=full, stderr=full).returncode == 2
    assert result.returncode == 2
    assert re.fullmatch(r"Error: cannot write to standard output: No space left.*\n", result.stderr)
    reader, writer = os.pipe()
    os.close(reader)
    result = with_streams(*arguments, stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, "")


def test_every_public_name_exists():
    assert all(getattr(moeplan, name) for name in moeplan.__all__)
