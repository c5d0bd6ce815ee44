"""Writes a command's files so that the output folder never holds old ones beside new ones."""

import hashlib
import json
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from costmodel.errors import InputError, InputWarning
from moeplan.files.outdated import outdated
from moeplan.interrupts import writing_output

MANIFEST = ".moeplan-files.json"  # which command wrote each file, and a digest of what it wrote
LOCK = ".moeplan-lock"
STAGING = ".moeplan-staging"  # holds `new/` and `old/`; and the files' `names`, while they are being swapped
ASIDE = "previous"  # the folder for a plan that was replaced, with what was made from it


def write_files(out: Path, command: str, files: Mapping[str, str | bytes], inputs: Iterable[Path] = ()) -> None:
    """Write `files` under `out`, and remove those that `command` wrote earlier and nobody has changed since.

    Names may hold subfolders, and `*.sh` are executable. A file is there only when all before it in `files` are.
    One of `inputs` is never removed; before it is replaced it is kept beside the new file, as `plan.previous.json`.
    An output that was edited is kept as `decode.yaml.edited`, which `kubectl apply -f .` passes over.
    A new plan sets the old one aside, with its launch files, replay and schedule.
    """
    contents = {name: data.encode(errors="replace") if isinstance(data, str) else data for name, data in files.items()}
    try:
        _check_targets(out, contents)
        out.mkdir(parents=True, exist_ok=True)
        with _locked(out), writing_output():
            messages = _write(out, command, contents, {path.resolve() for path in inputs})
    except OSError as error:
        raise InputError(
            f"cannot write to {out}: {error.strerror or error}. Earlier output is untouched. "
            "Free some space, or choose another folder with --out."
        ) from None
    for message in messages:
        warnings.warn(message, InputWarning, stacklevel=2)


def settle(out: Path) -> None:
    """Before reading a folder: wait for a run that is writing to it, or put back what a killed one took away."""
    with suppress(OSError):  # the reader then reports what is missing
        if (out / STAGING).exists():
            with _locked(out):
                pass


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    """Locks the folder, so that one run writes at a time, and undoes a swap that a killed run did not finish."""
    from filelock import FileLock

    with FileLock(out / LOCK):
        _roll_back(out)
        yield


def _write(out: Path, command: str, contents: dict[str, bytes], inputs: set[Path]) -> list[str]:
    """Writes the files, and returns the warnings to give."""
    manifest = _read_manifest(out)
    folder = next(name for name in _numbered(ASIDE) if not os.path.lexists(out / name))
    aside = {name: f"{folder}/{name}" for name in outdated(out, contents, manifest, inputs) if _is_inside(out, name)}
    manifest = {name: entry for name, entry in manifest.items() if name not in aside}
    earlier = {name for name, entry in manifest.items() if entry.get("command") == command} - contents.keys()
    present = {name for name in {*earlier, *contents} if _is_inside(out, name) and (out / name).is_file()}
    edited = {name for name in present & manifest.keys() if _is_edited(out / name, manifest[name].get("sha256"))}
    protected = {name for name in present if (out / name).resolve() in inputs}
    stale = (earlier & present) - edited - protected

    kept = {}
    messages = [
        f"{out / name} is from an earlier run, and stays since it was edited." for name in sorted(earlier & edited)
    ]
    if aside:
        messages.append(f"The earlier plan and what was made from it are now in {out / folder}.")
    for name in sorted((edited | protected) & contents.keys()):
        old = (out / name).read_bytes()
        if old != contents[name]:
            copy = _free_name(out, name, is_input=name in protected)
            kept[copy] = old
            if name not in protected:
                messages.append(f"{out / name} was edited; that version is kept as {Path(copy).name}.")

    manifest = {name: entry for name, entry in manifest.items() if name not in earlier}
    manifest |= {name: {"command": command, "sha256": _digest(data)} for name, data in contents.items()}
    record = json.dumps({"format_version": 1, "files": manifest}, indent=1).encode()
    try:
        _swap(out, kept | contents | {MANIFEST: record}, sorted(stale), aside)
    finally:
        _roll_back(out)
    return messages


def _numbered(name: str) -> Iterator[str]:
    return (name if number == 1 else f"{name}-{number}" for number in count(1))


def _check_targets(out: Path, names: Iterable[str]) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give --out a folder.")
    for name in names:
        if not _is_inside(out, name):
            raise InputError(f"{out / name} would lie outside {out}. Choose another folder with --out.")
        if (out / name).is_dir():
            raise InputError(f"{out / name} is a folder, where a file must go. Move it, or choose another --out.")


def _is_inside(out: Path, name: str) -> bool:
    return ".." not in Path(name).parts and (out / name).parent.resolve().is_relative_to(out.resolve())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _is_edited(path: Path, digest: str | None) -> bool:
    return path.is_symlink() or _digest(path.read_bytes()) != digest


def _read_manifest(out: Path) -> dict[str, dict[str, str]]:
    """A missing or damaged manifest lists nothing, so that nothing is removed."""
    try:
        return {name: dict(entry) for name, entry in json.loads((out / MANIFEST).read_bytes())["files"].items()}
    except (OSError, RecursionError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def _free_name(out: Path, name: str, is_input: bool) -> str:
    path = Path(name)
    if is_input:
        names: Iterator[str] = (str(path.with_stem(stem)) for stem in _numbered(f"{path.stem}.previous"))
    else:
        names = _numbered(f"{name}.edited")
    return next(free for free in names if not (out / free).exists())


def _swap(out: Path, contents: Mapping[str, bytes], stale: Sequence[str], aside: Mapping[str, str]) -> None:
    """Every old file leaves, the last one first, before any new one comes."""
    staging = out / STAGING
    names = [*stale, *contents]
    for name, data in contents.items():
        path = staging / "new" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o777 if name.endswith(".sh") else 0o666)  # less the user's umask
        path.write_bytes(data)
    (staging / "names.new").write_text(json.dumps([stale, list(contents), *aside.items()]))
    (staging / "names.new").replace(staging / "names")
    for name, target in aside.items():
        _rename(out / name, out / target)
    _move(reversed(names), out, staging / "old")
    _move(contents, staging / "new", out)
    (staging / "names").unlink()
    _prune(out, [*stale, *aside])


def _roll_back(out: Path) -> None:
    """Undoes `_swap`, from wherever it stopped."""
    staging = out / STAGING
    if (staging / "names").exists():
        lists = json.loads((staging / "names").read_text())
        stale, new, *aside = ([name for name in names if _is_inside(out, name)] for names in lists)
        _move([name for name in reversed(new) if not (staging / "new" / name).exists()], out, staging / "new")
        _move([*stale, *new], staging / "old", out)
        moves = [pair for pair in aside if len(pair) == 2]
        for name, target in reversed(moves):
            _rename(out / target, out / name)
        (staging / "names").unlink()
        _prune(out, [*new, *(target for _, target in moves)])
    shutil.rmtree(staging, ignore_errors=True)


def _move(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        _rename(source / name, target / name)


def _rename(source: Path, target: Path) -> None:
    if os.path.lexists(source):
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)


def _prune(out: Path, names: Iterable[str]) -> None:
    for folder in sorted({folder for name in names for folder in Path(name).parents[:-1]}, reverse=True):
        with suppress(OSError):  # goes only if it is empty
            (out / folder).rmdir()
