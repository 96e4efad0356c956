"""Converts observations and actions a batch at a time, in tensor operations on any device.

Batched simulators and exported policies use these. Each gives what `observations` and `actions`
give for one member.
"""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from PIL import Image
from torch import Tensor

from framework.errors import ConfigError
from framework.spaces.actions import Actions, scale_of
from framework.spaces.observations import LUMA, Observations, is_image, walk

Convert = Callable[[Tensor], Tensor]
Path = tuple[Any, ...]  # the keys and positions that lead to a part of a `Dict` or `Tuple`

_BOX = Image.Resampling.BOX
_CATEGORICAL = spaces.Discrete | spaces.MultiDiscrete
ARRAY_SPACES = spaces.Box | spaces.MultiBinary | _CATEGORICAL
_CPU = torch.device("cpu")


def observation_encoders(
    preprocess: Observations, device: torch.device = _CPU
) -> dict[str, dict[Path, Convert]]:
    """For each key that agents see, the functions whose results are joined on the last axis."""
    return {
        key: {
            part: _image_encoder(leaf, preprocess.size, preprocess.grayscale, device)
            if is_image(leaf)
            else _vector_encoder(key, leaf, device)
            for part, leaf in walk(space, path)
        }
        for key, (path, space) in preprocess.leaves.items()
    }


def action_decoders(space: gym.Space[Any], device: torch.device = _CPU) -> dict[Path, Convert]:
    """For each part of `space`, a function from the agent's flat actions to a batch of it."""
    decoders = {}
    starts = {True: 0, False: Actions(space).n_continuous}  # continuous values come first
    for path, leaf in walk(space):
        is_box = isinstance(leaf, spaces.Box)
        decoders[path] = _action_decoder(leaf, starts[is_box], device)
        starts[is_box] += Actions(leaf).size
    return decoders


def _vector_encoder(key: str, space: gym.Space[Any], device: torch.device) -> Convert:
    """Makes a function that flattens an observation to floats, with choices one-hot."""
    if not isinstance(space, ARRAY_SPACES):
        raise ConfigError(
            f"An exported policy or a batched simulator takes only arrays, and '{key}' is {space}. "
            "Convert it with a wrapper in 'env.wrappers', or leave it out with 'env.obs_keys'."
        )
    if not isinstance(space, _CATEGORICAL):
        return lambda values: values[..., None].flatten(1).float()
    counts = Actions(space).categories
    owners = torch.tensor([i for i, count in enumerate(counts) for _ in range(count)])
    options = torch.cat([torch.arange(count) for count in counts])
    options += torch.tensor(space.start).long().ravel()[owners]
    owners, options = owners.to(device), options.to(device)
    return lambda values: (values[..., None].flatten(1).long()[:, owners] == options).float()


def _image_encoder(
    space: gym.Space[Any], size: int | None, grayscale: bool, device: torch.device
) -> Convert:
    """Makes a function that resizes and greys an image, and puts its channels last."""
    shape = space.shape or ()
    frame = shape[-3:] if len(shape) > 2 else (1, *shape)
    channel_axis = -3 if frame[0] < min(frame[1:]) else -1
    height, width = frame[1:] if channel_axis == -3 else frame[:2]
    n_frames, luma = shape[0] if len(shape) == 4 else 1, torch.tensor(LUMA, device=device)
    resize = _resizer(height, width, size, device) if size and {height, width} != {size} else None

    def convert(image: Tensor) -> Tensor:
        planes = image.reshape(-1, n_frames, *frame).movedim(channel_axis, 2)
        if resize:
            planes = resize(planes.float())
        if grayscale and planes.shape[2] > 1:
            planes = (planes[:, :, :3].float() * luma[:, None, None]).sum(2, keepdim=True).round()
        return planes.flatten(1, 2).movedim(1, -1).to(torch.uint8)

    return convert


def _resizer(height: int, width: int, size: int, device: torch.device) -> Convert:
    """Makes a function that resizes images as Pillow does.

    Pillow rounds after each axis, and which one it takes first depends on its version.
    """
    across, down = _box_filter(width, size, device), _box_filter(height, size, device)
    orders: list[Convert] = [lambda x: down(across(x).mT).mT, lambda x: across(down(x.mT).mT)]
    noise = np.random.default_rng(0).integers(256, size=(16, height, width), dtype=np.uint8)
    resized = np.array([Image.fromarray(x).resize((size, size), _BOX) for x in noise])
    given, wanted = torch.tensor(noise, device=device).float(), torch.tensor(resized, device=device)
    return min(orders, key=lambda resize: resize(given).ne(wanted).sum())


def _box_filter(length: int, size: int, device: torch.device) -> Convert:
    """Averages along the last axis as Pillow does, with 22 bits after the point."""
    identity = Image.fromarray(np.eye(length, dtype=np.float32))
    covers = torch.tensor(np.asarray(identity.resize((size, length), _BOX))).sign()
    weights = (2**22 / covers.sum(0).double()).round().int().to(device)
    covers = covers.to(device)
    return lambda planes: (((planes @ covers).int() * weights + 2**21) // 2**22).float()


def _action_decoder(space: gym.Space[Any], start: int, device: torch.device) -> Convert:
    """Makes a function from the agent's flat actions, from `start` on, to members of `space`."""
    actions, shape = Actions(space), space.shape or ()
    part, lowest = slice(start, start + actions.size), actions.decode(np.zeros(actions.size))
    dtype = torch.tensor(lowest).dtype
    if not isinstance(space, spaces.Box):
        first = torch.tensor(lowest, device=device).long().ravel()
        last = torch.tensor(actions.categories, device=device) - 1
        return lambda action: (
            (action[:, part].long().clamp(min=0).minimum(last) + first).to(dtype).view(-1, *shape)
        )
    precision = np.promote_types(lowest.dtype, np.float32)  # not every runtime has float64
    centre, radius, low, high = torch.tensor(np.array(scale_of(space), precision), device=device)

    def decode(action: Tensor) -> Tensor:
        scaled = (centre + radius * action[:, part]).maximum(low).minimum(high)
        return (scaled if dtype.is_floating_point else scaled.round()).to(dtype).view(-1, *shape)

    return decode
