"""Declared columns, and the shaping of loosely typed values to fit them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from . import checks
from .aliases import Array, RowType


@dataclass(frozen=True)
class Field:
    """The shape of one row of a column, and its dtype: by default the buffer's `default_dtype`.

    >>> from sheeprl_buffers import ReplayBuffer
    >>> buffer = ReplayBuffer(8, fields={"obs": Field((2,)), "action": Field(dtype="uint8")})
    >>> buffer.store(obs=[0.5, 1], action=3)
    >>> buffer.get_all_rows()
    {'obs': array([[0.5, 1. ]], dtype=float32), 'action': array([3], dtype=uint8)}
    """

    shape: int | tuple[int, ...] = ()
    dtype: DTypeLike | None = None


def declare(fields: Mapping[str, Field] | None, default_dtype: DTypeLike) -> dict[str, RowType]:
    types = {}
    for key, field in (fields or {}).items():
        checks.check_column_key(key)
        if not isinstance(field, Field):
            raise ValueError(f"Declare {key!r} as Field(shape, dtype), not as {field!r}.")
        dtype = np.dtype(default_dtype if field.dtype is None else field.dtype).newbyteorder("=")
        shape = tuple(np.atleast_1d(field.shape).tolist())
        if dtype.kind not in "biufc" or not all(type(n) is int and n >= 0 for n in shape):
            raise ValueError(f"{key!r} needs whole sizes and a dtype of numbers, got {field}.")
        types[key] = dtype, shape
    return types


def to_array(key: str, value: Any, row_type: RowType | None, default_dtype: DTypeLike) -> Array:
    """Python's floats have no dtype of their own, so in a new column they get the default one."""
    try:
        array = checks.as_array(value)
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


def to_steps(key: str, array: Array, shape: tuple[int, ...], n_envs: int) -> Array:
    """One step or several of rows of `shape`, as `[steps, n_envs, ...]`.

    The axis of a single environment may be left out, and so may a row's if its shape is `[1]`.

    >>> to_steps("rewards", np.zeros(5), (1,), n_envs=1).shape
    (5, 1, 1)
    """
    for row in (shape, ()) if shape == (1,) else (shape,):
        leading = array.shape[: max(array.ndim - len(row), 0)]
        has_envs = len(leading) in (1, 2) and leading[-1] == n_envs
        if leading + row == array.shape and (has_envs or (n_envs == 1 and len(leading) < 2)):
            return array.reshape(math.prod(leading) // n_envs, n_envs, *shape)
    step = shape if n_envs == 1 else (n_envs, *shape)
    raise ValueError(f"{key!r} must be a step of shape {step} or several, got {array.shape}.")
