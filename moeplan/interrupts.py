"""What Ctrl-C does to the command.

It ends the process from the signal's handler. A KeyboardInterrupt would not do: libraries that are being imported turn
it into other errors, and finalizers print it and go on.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType


class _State:
    is_writing: bool = False
    has_written: bool = False
    is_pending: bool = False


_state = _State()


def end_on_ctrl_c() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a shell's background job ignores it
        signal.signal(signal.SIGINT, _handle)


@contextmanager
def writing_output() -> Iterator[None]:
    """Ctrl-C waits for the end of this, so that it can say which files are there."""
    _state.is_writing = True
    try:
        yield
        _state.has_written = True
    finally:
        _state.is_writing = False
        if _state.is_pending:
            _end()


def _handle(_signal: int, _frame: FrameType | None) -> None:
    _state.is_pending = True
    if not _state.is_writing:
        _end()


def _end() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    files = "the new files were already written" if _state.has_written else "earlier output is untouched"
    with suppress(OSError):
        new_line = "\n" if os.isatty(2) else ""  # after the ^C that a terminal echoes
        os.write(2, f"{new_line}Interrupted; {files}.\n".encode())
    os._exit(130)
