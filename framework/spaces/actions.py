"""Any Gymnasium action space as one flat vector."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from framework.errors import ConfigError

Decoder = Callable[[NDArray[Any], NDArray[Any]], Any]
_NO_BOUND = 2.0**53  # "unbounded" is often written as the largest number of the type


class Actions:
    """An agent's action is float32 `[size]`: the continuous values, then the discrete choices.

    Attributes:
        n_continuous: How many values are continuous. -1 and 1 stand for the bounds of their `Box`;
            a value without both is not rescaled, but is shifted to meet the one that it has.
        categories: For each discrete choice, the number of options, which are counted from 0.
        bounded: Whether every continuous value has both bounds.
    """

    def __init__(self, space: gym.Space[Any]) -> None:
        self.n_continuous = 0
        self.categories: tuple[int, ...] = ()
        self.bounded = True
        self._scales: list[tuple[Any, Any]] = []  # for each leaf: its zero, and a Box's radius
        self._decode = self._add(space)
        self.size = self.n_continuous + len(self.categories)

    def decode(self, action: NDArray[Any]) -> Any:
        """The member of the space nearest to an agent's action, or a batch of them."""
        return self._decode(action[..., : self.n_continuous], action[..., self.n_continuous :])

    def scale(self) -> NDArray[np.float64]:
        """`[2, size]`: the environment's own numbers are `scale[0] + scale[1] * action`."""
        values = [np.stack(pair) for pair in self._scales if pair[1] is not None]
        starts = [np.ravel(zero) for zero, radius in self._scales if radius is None]
        choices = [np.stack([start, np.ones_like(start)]) for start in starts]
        return np.concatenate([*values, *choices], 1, dtype=np.float64)

    def has_scale(self, scale: NDArray[Any]) -> bool:
        return scale.shape == (2, self.size) and np.allclose(scale, self.scale())

    def from_uniform(self, uniform: NDArray[Any]) -> NDArray[np.float32]:
        """Uniformly random actions, from `[..., size]` numbers in [0, 1)."""
        continuous, discrete = uniform[..., : self.n_continuous], uniform[..., self.n_continuous :]
        parts = [2 * continuous - 1, np.floor(discrete * self.categories)]
        return np.concatenate(parts, axis=-1, dtype=np.float32)

    def __str__(self) -> str:
        parts = [f"{self.n_continuous} continuous"] if self.n_continuous else []
        return ", ".join(parts + [f"1 of {n}" for n in self.categories])

    def _add(self, space: gym.Space[Any]) -> Decoder:
        if isinstance(space, spaces.Box):
            return self._add_box(space)
        if isinstance(space, spaces.Discrete):
            i, last, start = len(self.categories), int(space.n) - 1, int(space.start)
            self.categories += (last + 1,)
            self._scales.append((start, None))
            scalar = np.dtype(space.dtype).type
            return lambda _, choices: (
                scalar(start + min(max(int(choices[i]), 0), last))
                if choices.ndim == 1
                else np.minimum(np.maximum(choices[:, i], 0), last).astype(scalar) + scalar(start)
            )
        if isinstance(space, spaces.MultiDiscrete):
            return self._add_choices(space.nvec, space.start, space.dtype)
        if isinstance(space, spaces.MultiBinary):
            return self._add_choices(np.full(space.shape, 2), 0, space.dtype)
        if isinstance(space, spaces.Dict):
            named = {key: self._add(item) for key, item in space.items()}
            return lambda *action: {key: decode(*action) for key, decode in named.items()}
        if isinstance(space, spaces.Tuple):
            ordered = [self._add(item) for item in space]
            return lambda *action: tuple(decode(*action) for decode in ordered)
        raise ConfigError(
            f"The action space {space} has no fixed size. Add a wrapper to 'env.wrappers' that "
            "makes it a Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those."
        )

    def _add_choices(self, counts: NDArray[Any], start: Any, dtype: Any) -> Decoder:
        part = slice(len(self.categories), len(self.categories) + counts.size)
        self.categories += tuple(counts.ravel().tolist())
        self._scales.append((np.broadcast_to(start, counts.shape), None))
        return lambda _, choices: (
            choices[..., part]
            .reshape(*choices.shape[:-1], *counts.shape)
            .clip(0, counts - 1)
            .astype(dtype)
            + start
        )

    def _add_box(self, box: spaces.Box) -> Decoder:
        part = slice(self.n_continuous, self.n_continuous + box.low.size)
        self.n_continuous = part.stop
        centre, radius, low, high = scale_of(box)
        self.bounded &= bool(((low > -_NO_BOUND) & (high < _NO_BOUND)).all())
        self._scales.append((centre, radius))
        is_whole = not np.issubdtype(box.low.dtype, np.floating)

        def decode(values: NDArray[Any], _: NDArray[Any]) -> NDArray[Any]:
            scaled = np.minimum(np.maximum(centre + radius * values[..., part], low), high)
            scaled = np.rint(scaled) if is_whole else scaled
            return scaled.astype(box.dtype).reshape(values.shape[:-1] + box.shape)

        return decode


def with_bounds(space: gym.Space[Any], low: Any, high: Any) -> gym.Space[Any]:
    """`space` with each `Box` narrowed to `env.action_bounds`."""
    if not Actions(space).n_continuous:
        raise ConfigError(f"'env.action_bounds' is for continuous actions, and these are {space}.")

    def narrowed(part: gym.Space[Any]) -> gym.Space[Any]:
        if isinstance(part, spaces.Dict):
            return spaces.Dict([(key, narrowed(item)) for key, item in part.items()])
        if isinstance(part, spaces.Tuple):
            return spaces.Tuple(map(narrowed, part))
        return _narrowed_box(part, low, high) if isinstance(part, spaces.Box) else part

    return narrowed(space)


def _narrowed_box(box: spaces.Box, low: Any, high: Any) -> spaces.Box:
    if any(np.ndim(bound) and len(bound) != box.low.size for bound in (low, high)):
        raise ConfigError(
            f"'env.action_bounds': a list needs one number for each of the {box.low.size} values "
            f"of {box}."
        )
    low = np.maximum(box.low, np.resize(low, box.shape)).astype(box.dtype)
    high = np.minimum(box.high, np.resize(high, box.shape)).astype(box.dtype)
    if (low > high).any() or (low == high).all():
        raise ConfigError(f"'env.action_bounds' leaves nothing of {box}. Give [low,high].")
    return spaces.Box(low, high, dtype=box.low.dtype.type)


def scale_of(box: spaces.Box) -> tuple[NDArray[np.float64], ...]:
    """The centre and radius that 0 and 1 stand for, then the lowest and highest values, flat."""
    low, high = box.low.ravel().astype(np.float64), box.high.ravel().astype(np.float64)
    has_low, has_high = low > -_NO_BOUND, high < _NO_BOUND
    bottom = np.where(has_low, low, np.where(has_high, high - 2, -1))
    top = np.where(has_high, high, bottom + 2)
    centre, radius = (top + bottom) / 2, (top - bottom) / 2
    return centre, radius, low.clip(min=-_NO_BOUND), high.clip(max=_NO_BOUND)
