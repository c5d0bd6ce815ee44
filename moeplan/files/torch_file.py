"""Reads what `torch.save` wrote, without torch and without running anything in the file.

Such a file is a zip archive: a pickle that describes the objects, and the raw bytes of each tensor. The pickle may
name only tensors and plain containers, and every name resolves to a harmless replacement from this module.
"""

import io
import math
import pickle
import pickletools
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from costmodel.errors import InputError
from costmodel.limits import MAX_FILE_BYTES
from moeplan.files.loads.counts import check_size
from moeplan.files.text import read_bytes

_STORAGES = {
    "ByteStorage": "u1",
    "CharStorage": "i1",
    "ShortStorage": "i2",
    "IntStorage": "i4",
    "LongStorage": "i8",
    "HalfStorage": "f2",
    "FloatStorage": "f4",
    "DoubleStorage": "f8",
}
_OBJECT_OPCODES = {"BUILD", "INST", "OBJ", "NEWOBJ", "NEWOBJ_EX", "EXT1", "EXT2", "EXT4"}


def read_torch(path: Path) -> Any:
    """The saved object, with read-only numpy arrays for its tensors."""
    data = read_bytes(path)
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_FILE_BYTES:
                raise InputError(
                    f"{path} unpacks past the limit of {MAX_FILE_BYTES / 2**20:,.0f} MiB. Use a part of it."
                )
            return _Unpickler(archive, path).load()
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(
            f"{path} is damaged, or torch.save did not write it ({error!s:.80}). Dump it again, or save it as .npy."
        ) from None


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, path: Path) -> None:
        self.archive = archive
        self.path = path
        self.storages: dict[str, bytes] = {}
        names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        if len(names) != 1:
            raise ValueError("no data.pkl in it")
        self.folder = names[0].removesuffix("data.pkl")
        order = self.folder + "byteorder"
        self.byte_order = ">" if order in archive.namelist() and archive.read(order) == b"big" else "<"
        program = archive.read(names[0])
        self._check_opcodes(program)
        super().__init__(io.BytesIO(program))

    def _check_opcodes(self, program: bytes) -> None:
        """Checks the pickle without loading it. This also finds declared sizes that are larger than the file."""
        for opcode, argument, _ in pickletools.genops(program):
            if opcode.name == "GLOBAL":
                self.find_class(*str(argument).split(" ", 1))
            elif opcode.name in _OBJECT_OPCODES:
                raise self._refusal("a Python object")
            elif opcode.name.endswith("PUT") and int(argument or 0) > len(program):
                raise ValueError("an index is out of range")

    def _refusal(self, what: str) -> InputError:
        return InputError(
            f"{self.path} holds {what}, and moeplan reads only integer or float tensors in plain containers. "
            "Nothing in it was run. Save the numbers alone, or as .npy."
        )

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return self._tensor
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        raise self._refusal(f"{module}.{name}"[:80])

    def persistent_load(self, pid: Any) -> NDArray[Any]:
        _, code, key, _device, _size = pid
        if code not in _STORAGES.values():
            raise ValueError("unknown storage")
        if key not in self.storages:
            self.storages[key] = self.archive.read(f"{self.folder}data/{key}")
        return np.frombuffer(self.storages[key], self.byte_order + code)

    def _tensor(self, storage: NDArray[Any], offset: int, shape: Any, strides: Any, *_: Any) -> NDArray[Any]:
        """A tensor as a view of its storage. numpy checks that the view stays inside the storage."""
        check_size(math.prod(map(int, shape)), self.path)
        size = storage.itemsize
        return np.ndarray(shape, storage.dtype, storage, int(offset) * size, [int(step) * size for step in strides])
