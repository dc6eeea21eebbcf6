"""Pickles and `torch.save` archives, read without torch and without running code from the file.

A pickle runs code only through the classes and functions that it names. Here every name is refused, except the few
that rebuild a tensor, and those are answered by functions of this module.
"""

import functools
import io
import math
import pickle
import pickletools
import re
import zipfile
from collections import OrderedDict, defaultdict
from pathlib import Path
from typing import Any

from moescope.planning.errors import InputError

_STORAGE_DTYPES = {
    "LongStorage": "i8", "IntStorage": "i4", "ShortStorage": "i2", "CharStorage": "i1", "ByteStorage": "u1",
    "BoolStorage": "?", "DoubleStorage": "f8", "FloatStorage": "f4", "HalfStorage": "f2",
}  # fmt: skip


def load_pickle(file: Path) -> Any:
    """A pickle of plain containers, numbers and strings, such as a flight-recorder dump."""
    try:
        return _PlainUnpickler(file.read_bytes()).load()
    except Exception as error:  # A damaged pickle can raise almost any kind.
        raise _unreadable(file, error) from None


def load_torch_archive(file: Path) -> Any:
    """What `torch.save` wrote, with each tensor as a read-only numpy array."""
    try:
        with zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > file.stat().st_size:
                raise ValueError("it is compressed, which torch.save never does")
            folder = archive.namelist()[0].partition("/")[0]
            return _TensorUnpickler(archive.read(f"{folder}/data.pkl"), archive, folder).load()
    except Exception as error:
        raise _unreadable(file, error) from None


def _unreadable(file: Path, error: Exception) -> InputError:
    cause = str(error)[:300] or type(error).__name__
    return InputError(f"{file} cannot be read: {cause}. Copy it again, as the program that made it wrote it.")


def _check_sizes(data: bytes) -> None:
    """Refuse a length or a memo index that the data is too short for: the unpickler would allocate that much first."""
    stream, harmless = io.BytesIO(data), _harmless_opcodes()
    while True:
        if skipped := harmless.match(data, stream.tell()):
            stream.seek(skipped.end())
        opcode, argument, _ = next(pickletools.genops(stream))  # Raises on a length that runs past the end.
        if opcode.name == "STOP":
            return
        if opcode.name in ("PUT", "LONG_BINPUT", "FRAME") and int(argument or 0) > len(data):
            raise ValueError(f"it asks for room for {argument:,} items, and has only {len(data):,} bytes")


@functools.cache
def _harmless_opcodes() -> re.Pattern[bytes]:
    """A run of opcodes of fixed size. Most are, and `pickletools` would take a microsecond over each."""
    codes_by_size: dict[int, bytes] = defaultdict(bytes)
    for opcode in pickletools.opcodes:
        size = opcode.arg.n if opcode.arg else 0
        if size >= 0 and opcode.name not in ("STOP", "LONG_BINPUT", "FRAME"):
            codes_by_size[size] += re.escape(opcode.code.encode("latin-1"))
    choices = [b"[%b].{%d}" % (codes, size) for size, codes in sorted(codes_by_size.items())]
    small_memo_index = pickle.LONG_BINPUT + b"..\0\0"
    return re.compile(b"(?:%b)++" % b"|".join([*choices, small_memo_index]), re.DOTALL)


class _PlainUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        _check_sizes(data)
        super().__init__(io.BytesIO(data))

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it names {module}.{name}, and moescope runs no code from a file")


class _TensorUnpickler(_PlainUnpickler):
    def __init__(self, data: bytes, archive: zipfile.ZipFile, folder: str) -> None:
        super().__init__(data)
        self._archive, self._folder = archive, folder
        self._storages: dict[str, bytes] = {}
        marker = f"{folder}/byteorder"
        self._byte_order = ">" if marker in archive.namelist() and archive.read(marker) == b"big" else "<"

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return self._rebuild_tensor
            case "torch", _ if name in _STORAGE_DTYPES:
                return _STORAGE_DTYPES[name]
        return super().find_class(module, name)

    def persistent_load(self, reference: Any) -> tuple[bytes, str]:
        _, dtype, key, _device, _size = reference
        if key not in self._storages:
            self._storages[key] = self._archive.read(f"{self._folder}/data/{key}")
        return self._storages[key], dtype

    def _rebuild_tensor(self, storage: tuple[bytes, str], offset: int, shape: Any, strides: Any, *_: object) -> Any:
        import numpy as np

        data, code = storage
        if code not in _STORAGE_DTYPES.values() or offset < 0:
            raise ValueError("a tensor's storage is damaged")
        dtype = np.dtype(self._byte_order + code)
        if not math.prod(shape):
            return np.zeros(shape, dtype)
        if math.prod(shape) * dtype.itemsize > len(data):
            raise ValueError("a tensor is larger than its storage")
        # numpy checks that these strides stay inside the buffer.
        return np.ndarray(shape, dtype, data, offset * dtype.itemsize, [step * dtype.itemsize for step in strides])
