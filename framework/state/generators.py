"""The state of a random generator of Python, NumPy or torch, as numbers, text, lists and dicts."""

import random
from typing import Any

import numpy as np
import torch

_CLASSES: dict[str, Any] = {
    "system": random.SystemRandom,
    "python": random.Random,
    "generator": np.random.Generator,
    "random_state": np.random.RandomState,
    "bits": np.random.BitGenerator,
    "seeds": np.random.SeedSequence,
    "torch": torch.Generator,
}
GENERATORS = tuple(_CLASSES.values())
_ALGORITHMS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def get_state(generator: Any) -> dict[str, Any]:
    match generator:
        case random.SystemRandom():  # it has none, and no two readings of it are alike
            return {"kind": "system", "state": generator.random()}
        case random.Random():
            return {"kind": "python", "state": _as_lists(generator.getstate())}
        case torch.Generator():
            state = generator.get_state().numpy().tobytes().hex()
            return {"kind": "torch", "state": state, "device": str(generator.device)}
        case np.random.SeedSequence():
            return {"kind": "seeds", "state": _as_lists(generator.state)}
        case np.random.RandomState():
            return {"kind": "random_state", "state": _as_lists(generator.get_state(legacy=False))}
        case np.random.Generator():
            return get_state(generator.bit_generator) | {"kind": "generator"}
    # `spawn` draws nothing: it counts its children in the seed sequence.
    seeds = _as_lists(getattr(generator.seed_seq, "state", None))
    return {"kind": "bits", "state": _as_lists(generator.state), "seeds": seeds}


def set_state(generator: Any, saved: dict[str, Any]) -> None:
    if not isinstance(generator, _CLASSES[saved["kind"]]):
        raise TypeError(f"A {type(generator).__name__} cannot take a '{saved['kind']}' state.")
    state = saved["state"]
    match saved["kind"]:
        case "python":
            generator.setstate((state[0], tuple(state[1]), state[2]))
        case "torch":
            generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
        case "seeds":
            generator.__init__(**state)
        case "random_state":
            generator.set_state(state)
        case "generator" | "bits":
            seeds = saved["seeds"] and np.random.SeedSequence(**saved["seeds"])
            getattr(generator, "bit_generator", generator).__setstate__((state, seeds))


def from_state(saved: dict[str, Any]) -> Any:
    generator: Any
    match saved["kind"]:
        case "system":
            generator = random.SystemRandom()
        case "python":
            generator = random.Random()
        case "torch":
            generator = torch.Generator(saved["device"])
        case "seeds":
            generator = np.random.SeedSequence()
        case kind:
            bits = _ALGORITHMS[algorithm_of(saved)]()
            front = {"generator": np.random.Generator, "random_state": np.random.RandomState}
            generator = front[kind](bits) if kind in front else bits
    set_state(generator, saved)
    return generator


def algorithm_of(saved: dict[str, Any]) -> str:
    """Name the algorithm of a saved NumPy generator. Its state fits no other."""
    state = saved["state"]
    return state.get("bit_generator", "") if isinstance(state, dict) else ""


def has_drawn(generator: Any) -> bool:
    """Whether a generator may have been used since it was seeded. In doubt, it has."""
    if type(generator) is random.Random:
        return generator.getstate()[1][-1] != random.Random(0).getstate()[1][-1]  # the position
    bits: Any = _bits_of(generator)
    if type(bits) in _ALGORITHMS.values() and isinstance(bits.seed_seq, np.random.SeedSequence):
        return bool(_as_lists(bits.state) != _as_lists(type(bits)(bits.seed_seq).state))
    return True


def is_standard(generator: Any) -> bool:
    """Whether `from_state` can make one of the same class."""
    bits, classes = _bits_of(generator), {*GENERATORS, *_ALGORITHMS.values()}
    classes.remove(random.SystemRandom)
    return type(generator) in classes and (bits is None or type(bits) in classes)


def _bits_of(generator: Any) -> Any:
    return getattr(generator, "bit_generator", None) or getattr(generator, "_bit_generator", None)


def _as_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _as_lists(value) for key, value in state.items()}
    if isinstance(state, list | tuple | range):
        return [item if type(item) is int else _as_lists(item) for item in state]
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state
