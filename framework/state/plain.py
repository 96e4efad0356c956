"""Rewrites state so that `torch.load(weights_only=True)` reads it, and back."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from framework.errors import CheckpointError
from framework.state import generators, sets

_TAG = "__kind__"
_AS_THEY_ARE = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size)
# A subclass of one of these would come back as its base, and behave otherwise.
_CONTAINERS = (dict, OrderedDict, defaultdict, Counter, set, frozenset, deque)
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}


def encode(value: Any, key: str = "state") -> Any:
    """Rewrite `value` as tensors, numbers, text and plain containers.

    Raises:
        CheckpointError: A part of it could not be loaded again. The message names its key.
    """

    def tagged(kind: str, *parts: Any) -> dict[str, Any]:
        return {_TAG: kind, "parts": encode(parts, key)}

    if type(value) in _AS_THEY_ARE:
        return value
    if isinstance(value, torch.Tensor):
        return value.detach()
    is_subclass = isinstance(value, _CONTAINERS) and type(value) not in _CONTAINERS
    if is_subclass or isinstance(value, np.ma.MaskedArray | np.matrix):
        raise _refusal(value, key)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcUS":
        data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return tagged(kind, data, value.dtype.str, value.shape)
    if isinstance(value, Counter):
        return tagged("counter", dict(value))
    if isinstance(value, defaultdict) and value.default_factory in _FACTORIES.values():
        return tagged("defaultdict", getattr(value.default_factory, "__name__", ""), dict(value))
    if isinstance(value, Mapping) and not isinstance(value, defaultdict):
        pairs = [(encode(name, key), encode(item, f"{key}.{name}")) for name, item in value.items()]
        is_plain = all(type(name) in _AS_THEY_ARE and name != _TAG for name, _ in pairs)
        mapping = OrderedDict if isinstance(value, OrderedDict) else dict
        return mapping(pairs) if is_plain else {_TAG: mapping.__name__, "parts": (pairs,)}
    if type(value) in (list, tuple):
        items = [encode(item, f"{key}.{i}") for i, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, bytes | bytearray):
        return tagged(
            "bytes" if isinstance(value, bytes) else "bytearray", np.frombuffer(value, np.uint8)
        )
    if isinstance(value, deque):
        return tagged("deque", list(value), value.maxlen)
    if isinstance(value, set):
        return tagged("set", list(value), sets.table_size(value))
    if isinstance(value, frozenset):
        return tagged("frozenset", list(value))
    if isinstance(value, Path):
        return tagged("path", str(value))
    if generators.is_standard(value):
        return tagged("any_generator", generators.get_state(value))
    raise _refusal(value, key)


def _refusal(value: Any, key: str) -> CheckpointError:
    return CheckpointError(
        f"Cannot save '{key}', a {type(value).__name__}: checkpoints hold no pickled objects. "
        "Use numbers, text, arrays, tensors, and lists or dicts of those."
    )


def decode(value: Any) -> Any:
    """Undo `encode`."""
    if isinstance(value, dict) and _TAG in value:
        return _DECODERS[value[_TAG]](*decode(value["parts"]))
    if isinstance(value, dict):
        return type(value)((name, decode(item)) for name, item in value.items())
    if type(value) in (list, tuple):
        return type(value)(map(decode, value))
    return value


def map_tensors(encoded: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    """Copy the containers of what `encode` gave, with `function(tensor)` for each tensor."""
    if isinstance(encoded, dict):
        return type(encoded)((key, map_tensors(item, function)) for key, item in encoded.items())
    if type(encoded) in (list, tuple):
        return type(encoded)(map_tensors(item, function) for item in encoded)
    return function(encoded) if isinstance(encoded, torch.Tensor) else encoded


def _array(data: torch.Tensor, dtype: str, shape: tuple[int, ...]) -> Any:
    return np.frombuffer(data.numpy().tobytes(), dtype).reshape(shape).copy()


def _set(items: list[Any], table_size: int = 0) -> set[Any]:
    sets.refill(rebuilt := set[Any](), items, table_size)
    return rebuilt


def _generator(state: Any) -> np.random.Generator:
    generator = np.random.default_rng()
    generator.bit_generator.state = state
    return generator


def _random_state(state: Any) -> np.random.RandomState:
    generator = np.random.RandomState()
    generator.set_state(state)
    return generator


_DECODERS: dict[str, Any] = {
    "array": _array,
    "scalar": lambda *parts: _array(*parts)[()],
    "dict": dict,
    "OrderedDict": OrderedDict,
    "counter": Counter,
    "defaultdict": lambda factory, items: defaultdict(_FACTORIES[factory], items),
    "bytes": bytes,
    "deque": deque,
    "set": _set,
    "frozenset": frozenset,
    "bytearray": bytearray,
    "path": Path,
    "any_generator": generators.from_state,
    # Only older checkpoints have these two.
    "generator": _generator,
    "random_state": _random_state,
}
