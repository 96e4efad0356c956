"""Any Gymnasium observation as a dict of float32 vectors and uint8 images."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from PIL import Image

from framework.config.schema import EnvConfig
from framework.errors import ConfigError, FrameworkError, suggest

Arrays = dict[str, NDArray[Any]]
Leaf = tuple[tuple[Any, ...], gym.Space[Any]]  # the way to a part of an observation, and its space
Converter = Callable[[Any], NDArray[Any]]

ROW_KEYS = ("actions", "rewards", "is_first", "terminated", "truncated")
MASK = "action_mask"  # the column of `env.action_mask`
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_SMALLEST_IMAGE = 5


class Observations:
    """Chooses keys, flattens vectors, and resizes and greys images. It keeps no state.

    Attributes:
        critic_keys: Those of the `leaves` that only critics see.
    """

    def __init__(self, space: gym.Space[Any], config: EnvConfig) -> None:
        self.size, self.grayscale = config.screen_size, config.grayscale
        self.leaves, self.critic_keys = _choose(space, config)
        self.shapes = {key: self._shape(key, leaf) for key, (_, leaf) in self.leaves.items()}
        self._convert: dict[str, Converter] = {
            key: self._image if is_image(leaf) else _to_vector(leaf, has_its_shape=bool(leaf.shape))
            for key, (_, leaf) in self.leaves.items()
        }
        has_image = any(len(shape) == 3 for shape in self.shapes.values())
        if (self.size or self.grayscale) and not has_image:
            raise ConfigError(
                f"'env.{'screen_size' if self.size else 'grayscale'}' needs a uint8 image, and "
                f"{space} has none. To observe rendered frames, set env.pixels=True."
            )

    def __call__(self, observation: Any) -> Arrays:
        arrays = {}
        for key, (path, space) in self.leaves.items():
            try:
                value = observation
                for name in path:
                    value = value[name]
                try:
                    arrays[key] = self._read(key, space, value)
                except (RuntimeError, TypeError):  # NumPy refuses some of the tensors in a list
                    arrays[key] = self._read(key, space, without_tensors(value))
            except (LookupError, TypeError, ValueError) as error:
                raise FrameworkError(
                    f"The observation '{key}' does not fit its space {space}: {error!r}"
                ) from None
        return arrays

    def for_actor(self) -> "Observations":
        """The same preprocessing, without the critic's keys."""
        own = copy.copy(self)
        own.leaves = {k: leaf for k, leaf in self.leaves.items() if k not in self.critic_keys}
        own.shapes, own.critic_keys = {key: self.shapes[key] for key in own.leaves}, []
        return own

    def newest_frames(self, rows: Arrays) -> Arrays:
        """`rows` with only the last frame of each stack."""
        return rows | {key: rows[key][..., -shape[-1] :] for key, shape in self.shapes.items()}

    def _read(self, key: str, space: gym.Space[Any], value: Any) -> NDArray[Any]:
        if type(value) is not np.ndarray and isinstance(value, torch.Tensor):
            value = without_tensors(value)
        if space.shape and np.shape(value) != space.shape:
            raise ValueError(f"its shape is {np.shape(value)}")
        return self._convert[key](value)

    def _shape(self, key: str, space: gym.Space[Any]) -> tuple[int, ...]:
        if is_image(space):
            return self._image(np.zeros(space.shape or (), np.uint8)).shape
        try:
            return (spaces.flatdim(space),)
        except (NotImplementedError, ValueError):
            raise ConfigError(
                f"The observation '{key}' has no fixed size: {space}. Leave it out with "
                "'env.obs_keys', or convert it with a wrapper in 'env.wrappers'."
                + (" env=minigrid has one." if key == "mission" else "")
            ) from None

    def _image(self, value: Any) -> NDArray[np.uint8]:
        image = np.asarray(value)
        if image.dtype != np.uint8 and (image != image.clip(0, 255).round()).any():
            raise ValueError(f"its {image.dtype} values are not whole numbers from 0 to 255")
        frames = image if image.ndim == 4 else [image]  # a wrapper may have stacked some
        return np.concatenate([self._frame(frame.astype(np.uint8)) for frame in frames], axis=-1)

    def _frame(self, frame: NDArray[np.uint8]) -> NDArray[np.uint8]:
        image = _channels_last(frame)
        if self.size and image.shape[:2] != (self.size, self.size):
            size, planes = (self.size, self.size), np.moveaxis(image, -1, 0)
            resized = [Image.fromarray(p).resize(size, Image.Resampling.BOX) for p in planes]
            image = np.stack([np.asarray(plane) for plane in resized], axis=-1)
        if self.grayscale and image.shape[-1] not in (1, 3, 4):
            raise ConfigError(f"'env.grayscale' needs RGB or RGBA, not {image.shape[-1]} channels.")
        if self.grayscale and image.shape[-1] > 1:
            image = np.rint(image[..., :3] @ LUMA)[..., None]
        return np.ascontiguousarray(image, np.uint8)


def _to_vector(space: gym.Space[Any], has_its_shape: bool = False) -> Converter:
    """Chosen once, as asking a space for its class takes longer than converting a `Box`."""
    if isinstance(space, spaces.Box):
        return _flat if has_its_shape else partial(_sized, space.low.size)
    if isinstance(space, spaces.Discrete):
        return partial(_one_hot, int(space.start), int(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        starts, counts = (array.ravel().astype(np.int64) for array in (space.start, space.nvec))
        return partial(_one_hots, starts, counts, counts.cumsum() - counts, int(counts.sum()))
    if isinstance(space, spaces.MultiBinary):
        return partial(_bits, spaces.flatdim(space))
    if isinstance(space, spaces.Tuple):
        parts = [_to_vector(part) for part in space]
        return lambda value: np.concatenate([f(item) for f, item in zip(parts, value, strict=True)])
    if isinstance(space, spaces.Dict):
        named = {name: _to_vector(part) for name, part in space.items()}
        return lambda value: np.concatenate([f(value[name]) for name, f in named.items()])
    if isinstance(space, spaces.OneOf):
        return partial(_one_of, space, dict(enumerate(map(_to_vector, space.spaces))))
    return lambda value: _flat(spaces.flatten(space, value))


def _flat(value: Any) -> NDArray[np.float32]:
    return np.array(value, np.float32).ravel()


def _sized(size: int, value: Any) -> NDArray[np.float32]:
    if (vector := _flat(value)).size != size:
        raise ValueError(f"it has {vector.size} values in place of {size}")
    return vector


def _bits(size: int, value: Any) -> NDArray[np.float32]:
    vector = _sized(size, value)
    if np.count_nonzero(vector) != np.count_nonzero(vector == 1):
        raise ValueError(f"it is {value}")
    return vector


def _one_hot(start: int, count: int, value: Any) -> NDArray[np.float32]:
    given = np.asarray(value).item() - start
    if not 0 <= given < count or given % 1:
        raise ValueError(f"it is {value}")
    vector = np.zeros(count, np.float32)
    vector[int(given)] = 1
    return vector


def _one_hots(
    starts: NDArray[Any], counts: NDArray[Any], offsets: NDArray[Any], size: int, value: Any
) -> NDArray[np.float32]:
    given = np.asarray(value).reshape(starts.shape) - starts
    is_wrong = (given < 0) | (given >= counts)
    if given.dtype.kind != "i":
        is_wrong |= given % 1 != 0
    if np.count_nonzero(is_wrong):
        raise ValueError(f"it is {value}")
    vector = np.zeros(size, np.float32)
    vector[offsets + given.astype(np.intp)] = 1
    return vector


def _one_of(
    space: gym.Space[Any], options: dict[int, Converter], value: Any
) -> NDArray[np.float32]:
    index, member = value
    options[int(index)](member)  # for its refusals
    return _flat(spaces.flatten(space, value))


def without_tensors(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [without_tensors(item) for item in value]
    if isinstance(value, Mapping):
        return {name: without_tensors(item) for name, item in value.items()}
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.is_floating_point() else value).numpy(force=True)


def _channels_last(image: NDArray[Any]) -> NDArray[Any]:
    if image.ndim == 2:
        return image[..., None]
    return np.moveaxis(image, 0, -1) if image.shape[0] < min(image.shape[1:]) else image


def is_image(space: gym.Space[Any]) -> bool:
    return (
        isinstance(space, spaces.Box)
        and space.dtype == np.uint8
        and 2 <= len(space.shape) <= 4
        and sorted(space.shape)[-2] >= _SMALLEST_IMAGE
    )


def walk(space: gym.Space[Any], path: tuple[Any, ...] = ()) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for name, item in space.items() if isinstance(space, Mapping) else enumerate(space):
            yield from walk(item, (*path, name))
    else:
        yield path, space


def parts_under(space: gym.Space[Any], key: str) -> dict[tuple[Any, ...], gym.Space[Any]]:
    """The innermost spaces that a key such as `arm` or `arm/joints` stands for, by path."""
    return {path: part for path, part in walk(space) if _is_under("/".join(map(str, path)), key)}


def _is_under(name: str, key: str) -> bool:
    return f"{name}/".startswith(f"{key}/")


def _name_leaves(space: gym.Space[Any]) -> dict[str, Leaf]:
    leaves = list(walk(space))
    if not isinstance(space, spaces.Dict) and not any(is_image(leaf) for _, leaf in leaves):
        return {"state": ((), space)}
    named: dict[str, Leaf] = {}
    for path, leaf in leaves:
        key = "/".join(map(str, path)) if path else "rgb"
        while key in ROW_KEYS or key in named or key.startswith(("_", "next_")):
            key = f"obs_{key}"  # these names belong to the row format
        named[key] = path, leaf
    return named


def _choose(space: gym.Space[Any], config: EnvConfig) -> tuple[dict[str, Leaf], list[str]]:
    """The leaves that networks see, and the keys of those among them that only critics see."""
    leaves = _name_leaves(space)
    of_critic = _matches(leaves, config.critic_keys or [], "env.critic_keys")
    if keys := config.obs_keys or (["rgb"] if config.pixels and "rgb" in leaves else None):
        of_actor = _matches(leaves, keys, "env.obs_keys")
    else:
        of_mask = parts_under(space, config.action_mask) if config.action_mask else {}
        of_actor = {name for name, (path, _) in leaves.items() if path not in of_mask}
    if leaves and not of_actor - of_critic:
        raise ConfigError(
            f"Of the observations {sorted(leaves)}, env.critic_keys and env.action_mask leave the "
            "policy none. A mask is an input too if env.obs_keys names it."
        )
    renamed = {MASK: f"obs_{MASK}"} if config.action_mask else {}
    chosen = [name for name in leaves if name in of_actor | of_critic]
    critic_keys = [renamed.get(name, name) for name in chosen if name in of_critic]
    return {renamed.get(name, name): leaves[name] for name in chosen}, critic_keys


def _matches(leaves: dict[str, Leaf], keys: list[str], setting: str) -> set[str]:
    for key in keys:
        if not any(_is_under(name, key) for name in leaves):
            raise ConfigError(f"'{setting}': no observation '{key}'. {suggest(key, leaves)}")
    return {name for name in leaves for key in keys if _is_under(name, key)}
