"""Writes a command's files so that the output folder holds all of the old ones or all of the new."""

import hashlib
import json
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from costmodel.errors import InputError, InputWarning

MANIFEST = ".moeplan-files.json"  # which command wrote each file, and a digest of what it wrote


def write_files(out: Path, command: str, files: Mapping[str, str | bytes], inputs: Iterable[Path] = ()) -> None:
    """Write `files` under `out`, and remove those that `command` wrote earlier and nobody has changed since.

    Names may hold subfolders, and `*.sh` are executable. One of `inputs` is never removed; before it is
    replaced it is kept beside the new file, as `plan.previous.json`. An output that was edited is kept as
    `decode.yaml.edited`, which `kubectl apply -f .` passes over.
    """
    contents = {name: data.encode(errors="replace") if isinstance(data, str) else data for name, data in files.items()}
    try:
        _check_targets(out, contents)
        manifest = _read_manifest(out)
        earlier = {name for name, entry in manifest.items() if entry.get("command") == command} - contents.keys()
        present = {name for name in {*earlier, *contents} if _is_inside(out, name) and (out / name).is_file()}
        edited = {name for name in present & manifest.keys() if _is_edited(out / name, manifest[name].get("sha256"))}
        input_paths = {path.resolve() for path in inputs}
        protected = {name for name in present if (out / name).resolve() in input_paths}
        stale = (earlier & present) - edited - protected

        kept = {}
        messages = [
            f"{out / name} is from an earlier run, and stays since it was edited." for name in sorted(earlier & edited)
        ]
        for name in sorted((edited | protected) & contents.keys()):
            if (old := (out / name).read_bytes()) != contents[name]:
                copy = _free_name(out, name, is_input=name in protected)
                kept[copy] = old
                if name not in protected:
                    messages.append(f"{out / name} was edited; that version is kept as {Path(copy).name}.")

        manifest = {name: entry for name, entry in manifest.items() if name not in earlier}
        manifest |= {name: {"command": command, "sha256": _digest(data)} for name, data in contents.items()}
        record = json.dumps({"format_version": 1, "files": manifest}, indent=1).encode()
        _swap(out, kept | contents | {MANIFEST: record}, sorted(stale))
    except OSError as error:
        raise InputError(
            f"cannot write to {out}: {error.strerror or error}. Earlier output is untouched. "
            "Free some space, or choose another folder with --out."
        ) from None
    for message in messages:
        warnings.warn(message, InputWarning, stacklevel=2)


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
    path, numbers = Path(name), (f"-{n}" * (n > 1) for n in count(1))
    names = (path.with_stem(f"{path.stem}.previous{n}") if is_input else f"{name}.edited{n}" for n in numbers)
    return str(next(kept for kept in names if not (out / kept).exists()))


def _swap(out: Path, contents: Mapping[str, bytes], stale: Iterable[str]) -> None:
    """Write every file to a temporary folder, then rename them into place. A failure or Ctrl-C undoes it."""
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".staging-") as staging:
        names = [*contents, *stale]
        new = {name: Path(staging, f"{index}.new") for index, name in enumerate(contents)}
        old = {name: Path(staging, f"{index}.old") for index, name in enumerate(names) if (out / name).exists()}
        for name, path in new.items():
            path.touch(0o777 if name.endswith(".sh") else 0o666)  # less the user's umask
            path.write_bytes(contents[name])
        for name, path in old.items():
            shutil.copy2(out / name, path, follow_symlinks=False)
        try:
            for name in names:
                if name in new:
                    (out / name).parent.mkdir(parents=True, exist_ok=True)
                    new[name].replace(out / name)
                else:
                    (out / name).unlink()
        except BaseException:
            for name in names:
                with suppress(OSError):
                    if name in old:
                        old[name].replace(out / name)
                    else:
                        (out / name).unlink()
            raise
        finally:
            for folder in sorted({folder for name in names for folder in Path(name).parents[:-1]}, reverse=True):
                with suppress(OSError):  # goes only if it is empty
                    (out / folder).rmdir()
