"""Opening an Optuna study: in memory, in a journal file on one host, or in a database that several hosts share."""

from __future__ import annotations

import errno
import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from costmodel.errors import InputError

if TYPE_CHECKING:
    import optuna

CONNECT_TIMEOUT_S = 10
_NO_ROOM = "Free some space, or give --storage another file. The trials that were written are kept."
_FIXES: dict[int | None, str] = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), _NO_ROOM),
    errno.ENOENT: "Give a journal file in a folder that exists.",
}


def without_password(url: str) -> str:
    url = re.sub(r"(://[^:/]*):.*@", r"\1:***@", url)
    return re.sub(r"(?i)((?:password|passwd|pwd)=)[^&\s]*", r"\1***", url)


@contextmanager
def open_study(storage: str | None, name: str, fingerprints: Sequence[str]) -> Iterator[optuna.Study]:
    """The study of this name, made if it is new. It must belong to a problem with one of these fingerprints."""
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with _reported(storage):
            study = optuna.create_study(
                storage=_backend(storage) if storage else None,
                study_name=name,
                direction="maximize",
                sampler=optuna.samplers.RandomSampler(),  # never asked; the default one is slow to import
                load_if_exists=True,
            )
            if "problem" not in study.user_attrs and not study.get_trials(deepcopy=False):
                study.set_user_attr("format_version", 1)
                study.set_user_attr("problem", fingerprints[0])
            if study.user_attrs.get("problem") not in fingerprints:
                raise InputError(
                    f"the study {name!r} belongs to another problem. Give the options that it was started with, "
                    "or another --study name."
                )
            yield study
    finally:
        optuna.logging.set_verbosity(verbosity)


def _backend(storage: str) -> optuna.storages.BaseStorage:
    from optuna.storages import RDBStorage

    from optimizer.journal import open_journal

    scheme, separator, rest = storage.partition("://")
    if not separator or scheme in ("journal", "file"):
        return open_journal(rest or storage)
    if scheme in ("postgres", "postgresql"):
        options = {"connect_args": {"connect_timeout": CONNECT_TIMEOUT_S}}
        try:
            return RDBStorage(f"postgresql+psycopg://{rest}", engine_kwargs=options)
        except Exception:  # two workers that start at once race to create the tables; the loser finds them made
            return RDBStorage(f"postgresql+psycopg://{rest}", engine_kwargs=options)
    return RDBStorage(storage)


@contextmanager
def _reported(storage: str | None) -> Iterator[None]:
    """Turns a failure inside Optuna's storages into an InputError.

    Drivers quote the URL, so only the kind of failure is passed on.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raised_by = {Path(frame.filename).parts for frame in traceback.extract_tb(error.__traceback__)}
        if storage is None or not (isinstance(error, OSError) or any("storages" in parts for parts in raised_by)):
            raise
        kind = type(error).__name__
        if isinstance(error, OSError) and error.strerror:
            kind = error.strerror
            fix = _FIXES.get(error.errno, "Give --storage a file that you can read and write.")
        elif isinstance(error, ImportError):
            fix = "Its driver is missing; for PostgreSQL, install moeplan with the extra [postgres]."
        elif "://" in storage:
            fix = "Check that the server runs, and the URL's host, port, user, password and database."
        else:
            fix = "Give a journal file that moeplan wrote, or a new file in a folder that exists."
        raise InputError(f"the storage {without_password(storage)} failed ({kind}). {fix}") from None
