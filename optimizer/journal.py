"""A study's journal file, which outlives a worker that was killed in the middle of a line."""

import json
import mmap
import os
import warnings
from contextlib import suppress
from pathlib import Path

from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock

from costmodel.errors import InputError, InputWarning

STALE_LOCK_S = 5  # after this long, a journal's lock is taken to be a killed worker's
JOURNAL_START = b'{"op_code"'


def open_journal(path: str) -> JournalStorage:
    with suppress(FileNotFoundError), Path(path).open("rb") as file:
        if not JOURNAL_START.startswith(file.read(len(JOURNAL_START))):  # Optuna would append to any file
            raise InputError(f"{path} is not a study's journal. Give --storage a new file, or one that moeplan wrote.")
    return JournalStorage(JournalFileBackend(path, _MendingLock(path)))


class _MendingLock(JournalFileOpenLock):
    """Optuna appends under this lock. It reads past a torn last line, but would join the next record to it."""

    def __init__(self, path: str) -> None:
        super().__init__(path, STALE_LOCK_S)
        self.path = Path(path)

    def acquire(self) -> bool:
        super().acquire()
        try:
            _drop_torn_line(self.path)
        except BaseException:
            self.release()
            raise
        return True


def _drop_torn_line(path: Path) -> None:
    if not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        start = text.rfind(b"\n", 0, len(text) - 1) + 1
        line = text[start:]
    with suppress(ValueError):
        if line.endswith(b"\n") and json.loads(line):
            return
    os.truncate(path, start)
    warnings.warn(f"{path}: dropped its last line, which was written only in part.", InputWarning, stacklevel=2)
