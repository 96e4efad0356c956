"""Checks and conversions of what callers hand in. They all run before anything is stored."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from sheeprl_buffers.aliases import Array, Batch, RowType
from sheeprl_buffers.errors import MissingColumn
from sheeprl_buffers.memmap import MemmapArray

_WHOLE, _NUMBER = (int, np.integer), (int, float, np.number)  # a union would be built at each call
_MAX_PRIORITY = float(np.finfo(np.float32).max)


class RowsOnDevice:
    """Rows with an array's `dtype`, `shape` and `reshape`, whose values no check may read."""


def check_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, _WHOLE) or size <= 0:
            raise ValueError(f"{name} must be a whole number above zero, got {size!r}.")


def check_fraction(**values: float) -> None:
    for name, value in values.items():
        if not isinstance(value, _NUMBER) or not 0 <= value <= 1:
            raise ValueError(f"{name} must be a number from 0 to 1, got {value!r}.")


def check_key(key: object) -> None:
    if not isinstance(key, str):
        raise TypeError(f"A column's key must be a string, got {key!r}.")


def check_column_key(key: str) -> None:
    check_key(key)
    if key.startswith("_"):
        raise ValueError(f"Keys that start with an underscore are reserved: rename {key!r}.")


def check_choice(choices: tuple[str, ...], **values: object) -> None:
    for name, value in values.items():
        if value not in choices:
            raise ValueError(f"{name} must be one of {choices}, got {value!r}.")


def as_envs(envs: Iterable[int] | None, n_envs: int) -> Array:
    if envs is None:
        return np.arange(n_envs)
    chosen = as_array(envs if hasattr(envs, "dtype") else list(envs))
    if chosen.size and not _are_distinct_below(chosen, n_envs):
        raise ValueError(f"Environments must be distinct, from 0 to {n_envs - 1}; got {chosen}.")
    return chosen.astype(np.int64)


def _are_distinct_below(numbers: Array, bound: int) -> bool:
    if numbers.ndim != 1 or numbers.dtype.kind not in "iu":
        return False
    rising = np.sort(numbers)
    return rising[0] >= 0 and rising[-1] < bound and not np.count_nonzero(rising[1:] == rising[:-1])


def as_keys(keys: Iterable[str] | None, types: Mapping[str, RowType], name: str) -> list[str]:
    """The chosen keys of `types`, by default all."""
    chosen = [keys] if isinstance(keys, str) else list(types if keys is None else keys)
    require(types, chosen, f"`{name}`")
    return chosen


def as_array(value: Any) -> Array:
    """A scalar, list, array or tensor as an array."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value  # NumPy lacks it
        value = value.numpy()
    elif isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        value = [as_array(item) for item in value]
    return np.asarray(value)


def as_values(key: str, value: Any, row_type: RowType | None, default_dtype: DTypeLike) -> Any:
    """Python's floats have no dtype of their own, so in a new column they get the default one."""
    if isinstance(value, RowsOnDevice):
        return value
    try:
        array = as_array(value)
    except ValueError as error:
        raise ValueError(f"The rows of {key!r} must all have one shape: {error}") from None
    if hasattr(value, "dtype") or array.dtype.kind != "f":
        return array
    if row_type is None:
        return array.astype(np.result_type(default_dtype, np.float16))
    if row_type[0] == np.uint64:  # NumPy rounds a list of small and huge integers to floats
        exact = np.array(value, object)
        if all(type(number) is int and 0 <= number < 2**64 for number in exact.flat):
            return exact.astype(np.uint64)
    return array


def reshape_to_steps(key: str, array: Array, shape: tuple[int, ...], n_envs: int) -> Array:
    """One step or several of rows of `shape`, as `[steps, n_envs, ...]`.

    The axis of a single environment may be left out, and so may a row's if its shape is `[1]`.

    >>> reshape_to_steps("rewards", np.zeros(5), (1,), n_envs=1).shape
    (5, 1, 1)
    """
    for row in (shape, ()) if shape == (1,) else (shape,):
        leading = array.shape[: max(array.ndim - len(row), 0)]
        has_envs = len(leading) in (1, 2) and leading[-1] == n_envs
        if leading + row == array.shape and (has_envs or (n_envs == 1 and len(leading) < 2)):
            return array.reshape(math.prod(leading) // n_envs, n_envs, *shape)
    step = shape if n_envs == 1 else (n_envs, *shape)
    raise ValueError(f"{key!r} must be a step of shape {step} or several, got {array.shape}.")


def as_priorities(priorities: ArrayLike, shape: tuple[int, ...]) -> Array:
    array = as_array(priorities)
    if array.shape != shape or array.dtype.kind not in "biuf":
        got = f"{array.dtype} of {array.shape}"
        raise ValueError(f"Expected a priority for each row, as numbers of {shape}; got {got}.")
    if array.size and not 0 <= float(array.min()) <= float(array.max()) <= _MAX_PRIORITY:
        raise ValueError(
            f"Priorities must be from 0 to {_MAX_PRIORITY:.1e} and not NaN; got values from "
            f"{array.min()} to {array.max()}. Give the absolute value of a finite error."
        )
    return array


def as_ids(ids: ArrayLike) -> Array:
    array = as_array(ids)
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"ids must be integers, as a sample's `_ids` are; got {array.dtype}.")
    return array.astype(np.int64, copy=False)


def is_step(data: Any, types: Mapping[str, RowType], n_envs: int) -> bool:
    """Whether `data` is one step of these columns, and needs no conversion at all."""
    if type(data) is not dict or len(data) != len(types) or not types:
        return False
    for key, (dtype, shape) in types.items():
        value = data.get(key)
        if type(value) is not np.ndarray or value.dtype != dtype:
            return False
        if value.shape != (1, n_envs, *shape):
            return False
    return True


def as_steps(data: object) -> Batch:
    """`data` as plain arrays of numbers that agree on `[steps, n_envs]`."""
    if not isinstance(data, Mapping) or not data:
        raise ValueError(f"Expected a dict of NumPy arrays with a key or more, got {data!r:.80}.")
    for key, value in data.items():
        check_column_key(key)
        is_array = isinstance(value, (np.ndarray, MemmapArray, RowsOnDevice))
        if not is_array or value.dtype.kind not in "biufc":
            kind = f"{type(value).__name__} {getattr(value, 'dtype', '')}".strip()
            raise ValueError(f"{key!r} must be a NumPy array of numbers or bools, got {kind}.")
        if value.ndim < 2:
            raise RuntimeError(f"{key!r} must be [steps, n_envs, ...], got shape {value.shape}.")
    leading = {key: value.shape[:2] for key, value in data.items()}
    if len(set(leading.values())) > 1:
        raise RuntimeError(f"All arrays must agree on [steps, n_envs], got {leading}.")
    return {
        key: value if isinstance(value, RowsOnDevice) else np.asarray(value)  # type: ignore[misc]
        for key, value in data.items()
    }


def row_types(steps: Batch) -> dict[str, RowType]:
    return {key: (value.dtype.newbyteorder("="), value.shape[2:]) for key, value in steps.items()}


def require(types: Mapping[str, RowType], keys: Iterable[str], purpose: str) -> None:
    for key in keys:
        if key not in types:
            raise MissingColumn(f"{purpose} needs a column {key!r}; the columns are {list(types)}.")


def require_scalars(types: Mapping[str, RowType], keys: Iterable[str], purpose: str) -> None:
    """Refuse unless each key is a column with one value a row, as flags and rewards have."""
    for key in keys:
        if key not in types or types[key][1] not in ((), (1,)):
            require(types, [key], purpose)
            raise ValueError(f"{purpose} needs rows of shape [1] in {key!r}, not {types[key][1]}.")


def conform(data: Batch, types: Mapping[str, RowType], leading: tuple[int, ...]) -> Batch:
    """`data` in its columns' dtypes, if each array is `leading` rows and nothing is lost."""
    for key, value in data.items():
        if key not in types:
            raise KeyError(f"Unknown key {key!r}: the columns are {list(types)}.")
        if value.shape != (shape := leading + types[key][1]):
            raise ValueError(f"{key!r} must have shape {shape}, not {value.shape}.")
    return {key: _cast(key, value, types[key][0]) for key, value in data.items()}


def always_fits(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    """Whether `conform` takes any `source` value for a `target` column."""
    return np.can_cast(source, target) or (source.kind in "iu" and target == np.float32)


def _cast(key: str, value: Array, dtype: np.dtype[Any]) -> Array:
    if value.dtype == dtype:
        return value
    if value.dtype.kind not in ("biufc" if dtype.kind == "c" else "biuf"):
        raise ValueError(f"{key!r} is a {dtype} column and cannot hold {value.dtype} values.")
    with np.errstate(all="ignore"):
        cast = value.astype(dtype)
    lost = np.isfinite(value) & ~np.isfinite(cast) if dtype.kind in "fc" else cast != value
    if lost.any():
        raise ValueError(
            f"{key!r} is a {dtype} column and cannot hold {value[lost].flat[0]}. "
            "Convert the values, or give the column a wider dtype in `fields` or the first add."
        )
    return cast
