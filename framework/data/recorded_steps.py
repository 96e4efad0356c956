"""Turns steps that another program recorded, in the environment's own values, into rows.

The steps come as arrays `[time, ...]` by name. A part of a `Dict` or `Tuple` space has its path in
its name, as in `observations/goal/0`.
"""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from framework.data.checks import check_numbers, check_shapes
from framework.errors import ConfigError
from framework.spaces import Spaces
from framework.spaces.observations import Arrays, Observations, is_image, walk

_ARRAY_SPACES = (
    gym.spaces.Box | gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary
)


def array_name(root: str, path: tuple[Any, ...]) -> str:
    return "/".join(map(str, (root, *path)))


def observed_parts(preprocess: Observations) -> dict[tuple[Any, ...], gym.Space[Any]]:
    """The innermost spaces that `env.obs_keys` keeps, by path."""
    leaves = preprocess.leaves.values()
    return {path: part for start, space in leaves for path, part in walk(space, start)}


def read_observations(
    steps: Arrays, root: str, space: gym.Space[Any], preprocess: Observations, source: str
) -> Arrays:
    parts = {
        path: _read_in_space(steps, array_name(root, path), part, source)
        for path, part in observed_parts(preprocess).items()
    }
    leaves = preprocess.leaves
    if all(isinstance(leaf, gym.spaces.Box) and not is_image(leaf) for _, leaf in leaves.values()):
        return {key: _flatten(parts[path], np.float32) for key, (path, _) in leaves.items()}
    rows = [
        preprocess(_nest(space, dict(zip(parts, values, strict=True))))
        for values in zip(*parts.values(), strict=True)
    ]
    return {key: np.stack([row[key] for row in rows]) for key in leaves}


def read_actions(steps: Arrays, spaces: Spaces, source: str) -> NDArray[np.float32]:
    """The reverse of `Actions.decode`, for all steps at once."""
    values: list[NDArray[Any]] = []
    choices: list[NDArray[Any]] = []
    for path, space in walk(spaces.action_space):
        taken = _flatten(
            _read_in_space(steps, array_name("actions", path), space, source), np.float64
        )
        (values if isinstance(space, gym.spaces.Box) else choices).append(taken)
    zero, unit = spaces.actions.scale()
    return _flatten((np.hstack([*values, *choices]) - zero) / np.where(unit, unit, 1), np.float32)


def read_scalars(steps: Mapping[str, Any], name: str, source: str) -> NDArray[Any]:
    return _read_with_shape(steps, name, (), source)


def episode_spans(ends: NDArray[np.bool_]) -> Iterator[slice]:
    """Yields a slice for each episode, given which steps end one."""
    stops = [*np.flatnonzero(ends[:-1]) + 1, len(ends)] if len(ends) else []
    return (slice(int(start), int(stop)) for start, stop in pairwise([0, *stops]))


def to_episodes(
    observations: Arrays,
    next_observations: Arrays | None,
    actions: NDArray[np.float32],
    rewards: NDArray[Any],
    terminated: NDArray[np.bool_],
    truncated: NDArray[np.bool_],
) -> Iterator[Arrays]:
    """The rows of each episode, from arrays with one entry for each step.

    Without `next_observations`, the final one is unknown. After termination nothing is bootstrapped
    from it, so the one before stands in. Any other last step has to be dropped.
    """
    for span in episode_spans(terminated | truncated):
        start, last = span.start, span.stop - 1
        stop = last + int(next_observations is not None or terminated[last])
        final = observations if next_observations is None else next_observations
        is_last = np.arange(start, stop + 1)[:, None] == stop
        rows = {
            key: np.concatenate([column[start:stop], final[key][last : last + 1]])
            for key, column in observations.items()
        }
        yield rows | {
            "actions": np.concatenate([actions[start:stop], np.zeros_like(actions[:1])]),
            "rewards": _flatten(np.append(0, rewards[start:stop]), np.float32),
            "is_first": is_last[::-1],
            "terminated": is_last & terminated[last],
            "truncated": is_last & (truncated[last] | ~terminated[last]),
        }


def _read_in_space(steps: Arrays, name: str, space: gym.Space[Any], source: str) -> Any:
    """Values of the space's shape. Those of a `Box` may lie outside its bounds."""
    if not isinstance(space, _ARRAY_SPACES):
        return steps[name]
    values = _read_with_shape(steps, name, space.shape or (), source)
    if isinstance(space, gym.spaces.Box):
        return values
    indices = values.astype(np.float64) - getattr(space, "start", 0)
    if isinstance(space, gym.spaces.MultiBinary):
        count: Any = 2
    else:
        count = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
    if (wrong := (indices < 0) | (indices >= count) | (indices % 1 != 0)).any():
        raise ConfigError(f"'{name}' in {source} has {values[wrong][0]}, which is not in {space}.")
    return values.astype(space.dtype)


def _read_with_shape(
    steps: Mapping[str, Any], name: str, shape: tuple[int, ...], source: str
) -> NDArray[Any]:
    values = np.asarray(steps[name])
    if not {values.shape[1:], shape} <= {(), (1,)}:  # programs write a single number either way
        check_shapes({name: values.shape[1:]}, {name: shape}, source)
    check_numbers(values, name, source)
    return values.reshape(len(values), *shape)


def _flatten(values: NDArray[Any], dtype: Any) -> NDArray[Any]:
    with np.errstate(over="ignore"):  # infinity is refused with its key
        return values.reshape(len(values), -1).astype(dtype)


def _nest(
    space: gym.Space[Any], parts: dict[tuple[Any, ...], Any], path: tuple[Any, ...] = ()
) -> Any:
    """A member of the space, with None for what is not among the `parts`."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _nest(part, parts, (*path, key)) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_nest(part, parts, (*path, i)) for i, part in enumerate(space))
    return parts.get(path)
