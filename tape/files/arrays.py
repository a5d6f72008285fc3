"""The safetensors format: the length of a JSON header, that header, and the arrays' bytes.

The safetensors package checks a file for us, but neither reads nor writes one. Its reader has no
bfloat16 and panics when memory runs out, and its writer orders the metadata at random.
"""

import io
import json
import os
import zlib
from collections.abc import Mapping
from typing import Protocol, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from tape.core import Tensor
from tape.files.atomic import FilePath, atomic_write, require_file
from tape.kernels import Array

_NUMBERS = "f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"
_CODES = {np.dtype(f"<{x}"): f"{x[0].upper()}{8 * int(x[1])}" for x in _NUMBERS}  # such as "F32"
_CODES[np.dtype(bool)] = "BOOL"
_STORED_AS = {code: dtype for dtype, code in _CODES.items()} | {"BF16": np.dtype("<u2")}
_HEADER_LIMIT = 100_000_000  # bytes; the format allows no more
_CHECKSUM = "tape.checksum"  # the key, in the metadata, of "crc32 HEADER ARRAYS"


class HasState(Protocol):
    def state_dict(self) -> Mapping[str, ArrayLike]: ...


class _Entry(TypedDict):
    """What the header says of one array."""

    dtype: str
    shape: list[int]
    data_offsets: list[int]


def save(
    path: FilePath,
    tensors: HasState | Mapping[str, Tensor | ArrayLike],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a module, an optimizer, or a mapping of names to tensors and arrays.

    `metadata` maps text to text. The file is replaced whole or not at all, it carries a checksum,
    and the same arguments always give the same bytes.
    """
    if hasattr(tensors, "state_dict"):
        tensors = tensors.state_dict()
    if not isinstance(tensors, Mapping):
        raise TypeError(
            "save: pass a path and then a module or a mapping of names to arrays, "
            f"not {type(tensors).__name__}"
        )
    arrays = {name: _storable(name, value) for name, value in tensors.items()}
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))  # keeps each aligned
    header = _header({name: arrays[name] for name in names}, _own_metadata(metadata))
    with atomic_write(path) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            file.write(arrays[name].ravel().data)


def load(path: FilePath) -> dict[str, Array]:
    """The arrays of a safetensors file, by name. bfloat16, which NumPy lacks, becomes float32."""
    arrays = {}
    with _opened(path) as file:
        entries, _, checksum = _read_header(file)
        start = file.tell()
        for name, entry in sorted(entries.items()):
            if entry["dtype"] not in _STORED_AS:
                raise ValueError(
                    f"{file.name}: {name!r} has the dtype {entry['dtype']}, which is not "
                    "supported; save it as float32"
                )
            array = arrays[name] = np.empty(entry["shape"], _STORED_AS[entry["dtype"]])
            file.seek(start + entry["data_offsets"][0])
            if file.readinto(array.reshape(-1).data) != array.nbytes:
                raise ValueError(f"{file.name} was truncated while it was being read")
    if checksum is not None and checksum != _arrays_checksum(arrays):
        raise _mismatch(file.name, "arrays do")
    for name, entry in entries.items():
        if entry["dtype"] == "BF16":  # the upper half of a float32
            wide = arrays[name].astype(np.uint32)
            arrays[name] = np.left_shift(wide, 16, out=wide).view(np.float32)
    return arrays


def load_metadata(path: FilePath) -> dict[str, str]:
    """The metadata of a safetensors file, without reading its arrays."""
    with _opened(path) as file:
        return dict(sorted(_read_header(file)[1].items()))


def _storable(name: object, value: object) -> Array:
    """`value` as a little-endian array of a dtype that the format has."""
    if not isinstance(name, str):
        raise TypeError(f"save: a name must be text, not {name!r}")
    if name == "__metadata__":
        raise ValueError("save: the name '__metadata__' is reserved; use the argument `metadata`")
    if isinstance(value, Mapping) or hasattr(value, "state_dict"):
        raise TypeError(
            f"save: {name!r} is a {type(value).__name__}, and a file holds only arrays. "
            "Save it to a file of its own, or add its arrays under names with a prefix"
        )
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"save: {name!r} is a masked array, and would lose its mask")
    try:
        array = np.asarray(value.data if isinstance(value, Tensor) else value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"save: {name!r} cannot be made into one array") from error
    dtype = array.dtype.newbyteorder("<")
    if dtype not in _CODES:
        raise TypeError(
            f"save: {name!r} holds {array.dtype} data; a file holds floats, integers and "
            "booleans, and text in its `metadata`"
        )
    return array.astype(dtype, copy=False)


def _own_metadata(metadata: Mapping[str, str] | None) -> dict[str, str]:
    """In order, and without another file's checksum, which some other reader has passed on."""
    if metadata is not None and not isinstance(metadata, Mapping):
        raise TypeError(f"save: metadata must be a mapping, not {type(metadata).__name__}")
    own = dict(metadata or {})
    for key, value in own.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(
                f"save: metadata maps text to text, but {key!r} maps to "
                f"{type(value).__name__}; convert it with str() or json.dumps()"
            )
    return {key: own[key] for key in sorted(own) if key != _CHECKSUM}


def _header(arrays: dict[str, Array], metadata: dict[str, str]) -> bytes:
    entries, start = dict[str, _Entry](), 0
    for name, array in arrays.items():
        span = [start, start + array.nbytes]
        entries[name] = _Entry(dtype=_CODES[array.dtype], shape=[*array.shape], data_offsets=span)
        start += array.nbytes
    checksum = f"{_header_checksum(entries, metadata)} {_arrays_checksum(arrays)}"
    header = {"__metadata__": metadata | {_CHECKSUM: checksum}, **entries}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    if len(text) > _HEADER_LIMIT:
        raise ValueError(
            f"save: the names and metadata take {len(text):,} bytes; the limit is {_HEADER_LIMIT:,}"
        )
    return text + b" " * (-len(text) % 8)


def _read_header(file: io.BufferedReader) -> tuple[dict[str, _Entry], dict[str, str], str | None]:
    """The entries, the metadata, and the arrays' checksum if there is one."""
    entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    metadata = entries.pop("__metadata__", None) or {}
    if _CHECKSUM not in metadata:
        return entries, metadata, None
    of_header, _, of_arrays = metadata.pop(_CHECKSUM).rpartition(" ")
    if of_header != _header_checksum(entries, metadata):
        raise _mismatch(file.name, "header does")
    return entries, metadata, of_arrays


def _header_checksum(entries: dict[str, _Entry], metadata: dict[str, str]) -> str:
    """Of what a header says, and not of its layout, which another writer is free to change."""
    facts = {name: [entry["dtype"], entry["shape"]] for name, entry in entries.items()}
    text = json.dumps({"__metadata__": metadata, **facts}, sort_keys=True, separators=(",", ":"))
    return f"crc32 {zlib.crc32(text.encode()):08x}"


def _arrays_checksum(arrays: dict[str, Array]) -> str:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].ravel().data, checksum)
    return f"{checksum:08x}"


def _mismatch(path: str, part: str) -> ValueError:
    return ValueError(
        f"{path} is damaged: its {part} not match its checksum. Get another copy; if a program "
        f"changed it on purpose, have that leave {_CHECKSUM!r} out of the metadata"
    )


def _opened(path: FilePath) -> io.BufferedReader:
    """The file, once the safetensors package has found it sound."""
    import safetensors

    size = require_file(path).st_size
    with open(path, "rb") as file:  # which says why it cannot be read, as the package does not
        start = file.read(9)
    try:
        with safetensors.safe_open(os.fspath(path), "np"):
            return open(path, "rb")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{os.fspath(path)} {_fault(start, size, error)}") from None


def _fault(start: bytes, size: int, error: Exception) -> str:
    """What is wrong with a file. Its first nine bytes should be the header's length and a brace."""
    length = int.from_bytes(start[:8], "little")
    if not size:
        return "is empty, and not a safetensors file"
    if size < 9:
        return f"is truncated, or not a safetensors file: it has only {size} bytes"
    if start[8:] == b"{" and length <= _HEADER_LIMIT:
        cause = f"its header asks for {length:,} bytes of {size:,}" if length > size - 8 else error
        return f"is truncated or damaged ({' '.join(str(cause).split())[:200]})"
    if start.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x04", b"\x80\x05")):
        return (
            "is not a safetensors file but a zip archive or a pickle, as torch.save writes; "
            "use safetensors.torch.save_file instead"
        )
    if start.startswith(b"version h"):
        return "is not a safetensors file but a Git LFS pointer; run `git lfs pull`"
    return "is not a safetensors file, or its start is damaged"
