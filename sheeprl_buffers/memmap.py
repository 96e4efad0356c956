"""An array in a file, which pickles as a reference to that file."""

import math
import mmap
import os
import tempfile
import warnings
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from sheeprl_buffers.aliases import Array, PathLike
from sheeprl_buffers.system import reserve

COPY_ON_WRITE = ("c", "copyonwrite")
_READ_ONLY = ("r", "readonly")
_MODES = ("r+", "w+", "readwrite", "write", *COPY_ON_WRITE)
Wrapper = TypeVar("Wrapper", bound="MemmapArray")


class MemmapArray(np.lib.mixins.NDArrayOperatorsMixin):
    """A memory-mapped array that indexes and computes like a NumPy one.

    Without `filename` it lives in a temporary file that is deleted with it. A pickle or a copy
    refers to the same file, and never owns or deletes it. `mode` is one of `np.memmap`'s: "r" and
    "readonly" open a file that exists, and never change it. `reset` zeroes a file that exists.

    >>> array = MemmapArray((2, 3), dtype="float32")
    >>> array[0] = 1
    >>> float((array + 1).sum())
    9.0
    """

    _array: Array | None = None  # opened at first use: a reference unpickles without its file
    _offset, _owner = 0, False

    def __init__(
        self,
        shape: int | tuple[int, ...],
        dtype: DTypeLike | None = None,
        mode: str = "r+",
        reset: bool = False,
        filename: PathLike | None = None,
    ) -> None:
        check_mode(mode, _READ_ONLY)
        dtype, shape = np.dtype(dtype), tuple(np.atleast_1d(shape).tolist())
        if dtype.hasobject or any(size < 0 for size in shape):
            raise ValueError(f"Cannot map an array of dtype {dtype} and shape {shape} to a file.")
        n_bytes = math.prod(shape) * dtype.itemsize
        if mode in _READ_ONLY:
            self.filename = _readable(filename, n_bytes, reset)
            self.shape, self.dtype, self.mode = shape, dtype, mode
            return
        if filename is None:
            descriptor, filename = tempfile.mkstemp(suffix=".memmap")
            os.close(descriptor)
            weakref.finalize(self, _delete, filename, os.getpid())
        elif Path(filename).exists():
            warnings.warn(f"{filename} exists already; this array will change it.", stacklevel=2)
        self.filename, self._owner = Path(filename).resolve(), True
        self.shape, self.dtype, self.mode = shape, dtype, mode
        self.filename.parent.mkdir(parents=True, exist_ok=True)
        reserve(self.filename, max(1, n_bytes))
        if reset or mode in ("w+", "write"):
            self.array[...] = 0

    @classmethod
    def from_array(
        cls, array: "Array | MemmapArray", mode: str = "r+", filename: PathLike | None = None
    ) -> Self:
        """Copy `array` into a file, or refer to it if `filename` is where it lies already."""
        place = _place(array)
        if place and filename is not None and Path(filename).resolve() == place[0]:
            return wrap_mapped(cls, np.asarray(array), *place, mode)
        if mode in _READ_ONLY:
            raise ValueError(f"With mode={mode!r}, nothing can be copied into a file.")
        new = cls(array.shape, array.dtype, mode, filename=filename)
        new[...] = array
        return new

    @property
    def array(self) -> Array:
        """The `np.memmap`. Setting it copies values in, or refers to a mapped array's file."""
        if self._array is None:
            mode: Any = (
                "r+" if self.mode in ("w+", "write") else self.mode
            )  # or it would be emptied
            self._array = np.memmap(self.filename, self.dtype, mode, self._offset, self.shape)
        return self._array

    @array.setter
    def array(self, value: "Array | MemmapArray") -> None:
        if not isinstance(value, np.ndarray | MemmapArray):
            raise ValueError(f"`array` takes a NumPy or memmap array, got {type(value).__name__}.")
        place = _place(value)
        if place and place[0] != self.filename:
            self.__dict__ = wrap_mapped(type(self), np.asarray(value), *place, self.mode).__dict__
        elif value.size != self.array.size:
            raise ValueError(f"Cannot set an array of shape {self.shape} from {value.shape}.")
        else:
            self.array[...] = np.reshape(value, self.shape)

    @property
    def has_ownership(self) -> bool:
        """Whether this object made the file. An unnamed file goes when its owner does."""
        return self._owner

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_array": None, "_owner": False}

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.array, dtype=dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        outputs = options.get("out", ())
        if outputs:
            options["out"] = _unwrap(outputs)
        result = getattr(ufunc, method)(*_unwrap(inputs), **options)
        return outputs[0] if len(outputs) == 1 else result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.array, name)

    def __getitem__(self, index: Any) -> Any:
        return self.array[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.array[index] = value

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"MemmapArray(shape={self.shape}, dtype={self.dtype}, filename='{self.filename}')"


def check_mode(mode: str, others: tuple[str, ...] = ()) -> None:
    """Refuse a mode that is neither writable nor among `others`."""
    if mode not in (modes := _MODES + others):
        which = "one" if others else "a writable one"
        raise ValueError(f"The memmap mode must be {which} of {modes}, got {mode!r}.")


def wrap_mapped(
    cls: type[Wrapper], array: Array, filename: Path, offset: int, mode: str
) -> Wrapper:
    """Wrap rows that are mapped already, without opening a further file."""
    new = cls.__new__(cls)
    new.filename, new._offset, new._array = filename, offset, array.view(np.memmap)
    new.shape, new.dtype, new.mode = array.shape, array.dtype, mode
    if mode in _READ_ONLY:
        new._array.flags.writeable = False
    return new


def _readable(filename: PathLike | None, n_bytes: int, reset: bool) -> Path:
    """The file that a read-only array opens, which must hold all of it."""
    if filename is None or reset:
        raise ValueError("A read-only mode needs the `filename` of a file, and cannot `reset` it.")
    path = Path(filename).resolve()
    if (size := path.stat().st_size) < n_bytes:
        raise ValueError(f"{path} has {size:,} bytes, and this shape and dtype need {n_bytes:,}.")
    return path


def _place(array: object) -> tuple[Path, int] | None:
    """The file and offset of a whole mapping. A slice of an np.memmap does not know its own."""
    if isinstance(array, MemmapArray):
        return array.filename, array._offset
    if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) and array.filename:
        return Path(array.filename).resolve(), array.offset
    return None


def _unwrap(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(np.asarray(value) if isinstance(value, MemmapArray) else value for value in values)


def _delete(filename: PathLike, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        with suppress(OSError):
            Path(filename).unlink()
