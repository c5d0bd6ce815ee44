"""moeplan's packages have plain names, which a user's own files may have too."""

import sys
from importlib.util import find_spec
from pathlib import Path

PACKAGES = ("costmodel", "constraints", "optimizer", "studies")


def guard_imports() -> None:
    """Drops the working folder from the import path of `python -m moeplan`; raises if a file hides a package."""
    home = Path(__file__).resolve().parent.parent
    if sys.argv[:1] == ["-m"] and "-m" in sys.orig_argv and "moeplan" in sys.orig_argv and Path.cwd().resolve() != home:
        sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path.cwd().resolve()]
    for name in PACKAGES:
        spec = find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve().parent != home / name:
            raise ImportError(
                f"{spec.origin} hides moeplan's own package {name!r}. Rename that file or run from another folder; "
                "the `moeplan` command is not affected."
            )
