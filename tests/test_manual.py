"""The manual's examples run, and its links resolve.

A page's `sh` blocks run in order, in one empty folder. A block marked `sh no-run` needs a cluster or a server, so its
moeplan commands are only parsed. A block marked `file=NAME` is saved under that name.
"""

import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pytest

import moeplan
from moeplan.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(page, marker):
    return [text for info, text in FENCE.findall(page.read_text("utf-8")) if info == marker]


def files(page):
    fenced = FENCE.findall(page.read_text("utf-8"))
    return {info.partition("file=")[2]: text for info, text in fenced if "file=" in info}


def commands(page, marker):
    """Each is a list of words."""
    lines = "".join(blocks(page, marker)).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def name(page):
    return str(page.relative_to(ROOT))


def for_pages_with(marker):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, marker)], ids=name)


@pytest.fixture
def offline(monkeypatch):
    def refuse(*arguments, **options):
        pytest.fail("an example used the network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


@pytest.fixture(scope="module")
def first_plan():
    return moeplan.optimize(moeplan.Problem(slo="20tps", gpus=226))


def write_the_readers_files(first_plan):
    """What a how-to page takes its reader to have already. The expert loads and the trace are synthetic."""
    first_plan.save("moeplan-out")
    rng = np.random.default_rng(0)
    for file in ("loads.npy", "today.npy"):
        np.save(file, rng.lognormal(sigma=0.5, size=(58, 256)))
    requests = (f"{second},{rng.integers(500, 4000)},{rng.integers(50, 300)}" for second in range(200))
    Path("requests.csv").write_text("\n".join(["arrived_at,num_prefill_tokens,num_decode_tokens", *requests]))


@for_pages_with("sh")
def test_the_shell_examples_run(page, cli, offline, first_plan, monkeypatch):
    examples = commands(page, "sh")
    for words in examples:
        assert words[0] in ("moeplan", "chmod", *(f"./{file}" for file in files(page))), "mark it `sh no-run`"
        assert not re.search(r"://|--run[ =](local|slurm)", " ".join(words)), "mark it `sh no-run`"

    if page.parent.name == "how-to":
        write_the_readers_files(first_plan)
    for file, text in files(page).items():
        Path(file).write_text(text)
    if not any("pick" in words for words in examples):  # the front and the advice take most of a plan's time
        monkeypatch.setattr("moeplan.api.assemble.front", lambda *_: [])
        monkeypatch.setattr("moeplan.api.optimize.advice", lambda *_: [])
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)

    for words in examples:
        if words[0] == "moeplan":
            cli(*words[1:])
        else:
            subprocess.run(words, check=True)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_examples_that_need_a_cluster_have_real_options(page):
    context = click.Context(main)
    for program, *arguments in commands(page, "sh no-run"):
        if program == "moeplan":
            command_name, command, options = main.resolve_command(context, arguments)
            command.make_context(command_name, options, parent=context)


@for_pages_with("python")
def test_the_python_examples_run(page, tmp_path):
    code = "\n".join(blocks(page, "python"))
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_links_resolve(page):
    for link in re.findall(r"\]\(([^):]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
