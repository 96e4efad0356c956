"""A batched simulator as tensors: checked, preprocessed, and copied out of its own memory."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from framework.config.schema import EnvConfig
from framework.envs.batched.make import make_simulator, wrap_simulator
from framework.errors import ConfigError, FrameworkError
from framework.spaces import Spaces
from framework.spaces.batched import Path, action_decoders, observation_encoders
from framework.spaces.observations import walk

Tensors = dict[str, Tensor]


class Result(NamedTuple):
    """What a step returned. Each tensor is `[num_envs, ...]`, and the caller's to keep."""

    observation: Tensors
    rewards: Tensor  # float32 `[num_envs, 1]`
    terminated: Tensor  # bool `[num_envs, 1]`
    truncated: Tensor
    scores: Tensor  # the rewards beneath all wrappers
    info: Mapping[str, Any]  # as it came, and so valid only until the next call


class Simulator:
    """Takes the agent's flat actions, and gives what the agent observes.

    Whatever arrays the simulator uses, they come out as tensors on its own device. NumPy's and
    torch's share their memory on the way in and out, and any other's cross by DLPack.

    Attributes:
        env: The simulator, with its wrappers.
        mode: When it resets a member whose episode has ended.
        device: Where its arrays are. The first `reset` shows that.
    """

    def __init__(self, config: EnvConfig, seed: int, device: torch.device, render: bool) -> None:
        self.name, self.num_envs, self._info_keys = config.id, config.num_envs, config.info_keys
        self.env = make_simulator(config, seed, device, render)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.mode = _autoreset_mode(self.env, config)
            self.env, self._own_rewards = wrap_simulator(self.env, config)
            observation_space = self.env.single_observation_space
            self.spaces = Spaces(observation_space, self.env.single_action_space, config)
            self._shapes = {path: leaf.shape for path, leaf in walk(observation_space)}
            self._move_to(torch.device("cpu"))
            on_failure.pop_all()

    def reset(self, seed: int) -> Tensors:
        """Reset all members."""
        observation, _ = self._unpack(self.env.reset(seed=seed), "reset", "observation, info")
        first_path = next(iter(next(iter(self._encoders.values()))))
        array = self._part(observation, first_path)
        self._to_own_array = _converter_to(array)
        if (device := _as_tensor(array).device) != self.device:
            self._move_to(device)
        return self.read(observation)

    def reset_members(self, mask: Tensor) -> Tensors:
        """Reset those of a bool `[num_envs]`, in the disabled mode. Only their rows are valid."""
        result = self.env.reset(options={"reset_mask": mask.numpy(force=True).copy()})
        return self.read(self._unpack(result, "reset", "observation, info")[0])

    def step(self, actions: Tensor) -> Result:
        actions = actions.to(self.device)
        parts = {path: self._to_own_array(f(actions)) for path, f in self._decoders.items()}
        result = self.env.step(_nest(self.spaces.action_space, parts))
        names = "observation, rewards, terminated, truncated, info"
        observation, rewards, terminated, truncated, info = self._unpack(result, "step", names)
        rewards = scores = self._column(rewards, "rewards", torch.float32)
        if self._own_rewards:
            scores = self._column(self._own_rewards.rewards, "rewards", torch.float32)
        return Result(
            self.read(observation),
            rewards,
            self._column(terminated, "terminated", torch.bool),
            self._column(truncated, "truncated", torch.bool),
            scores,
            info if isinstance(info, Mapping) else {},
        )

    def read(self, observation: Any, size: int | None = None) -> Tensors:
        """Preprocess a batch of observations, by default one of all members."""
        encoded = {}
        for key, encoders in self._encoders.items():
            parts = [f(self._batch(observation, path, key, size)) for path, f in encoders.items()]
            encoded[key] = torch.cat(parts, -1).contiguous()  # always a copy
        return encoded

    def read_final(self, final: Any, ended: Tensor, observation: Tensors) -> Tensors:
        """The `final_obs` of a same-step simulator. Only the rows of `ended` members are valid."""
        is_list = isinstance(final, list) or getattr(final, "dtype", None) is np.dtype(object)
        if not is_list:
            return self.read(final)
        # One object for each member, as Gymnasium's SyncVectorEnv gives them.
        members, space = ended[:, 0].nonzero()[:, 0], self.spaces.observation_space
        if not (items := [final[i] for i in members.tolist()]):
            return observation
        batch: Any = create_empty_array(space, len(items))
        rows = self.read(concatenate(space, items, batch), len(items))
        return {key: observation[key].index_copy(0, members, rows[key]) for key in rows}

    def read_info(self, info: Mapping[str, Any]) -> Tensors:
        """The numbers of `env.info_keys`, with NaN for a member that did not report one."""
        numbers = {}
        for source in (info, info.get("final_info") or {}):
            for key in (key for key in self._info_keys if key in source):
                values = self._column(source[key], f"info['{key}']", torch.float32)
                if f"_{key}" in source:
                    reported = self._column(source[f"_{key}"], f"info['_{key}']", torch.bool)
                    values = values.where(reported, torch.nan)
                numbers[f"info/{key}"] = values
        return numbers

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _move_to(self, device: torch.device) -> None:
        self.device = device
        self._encoders = observation_encoders(self.spaces.preprocess, device)
        self._decoders = action_decoders(self.spaces.action_space, device)

    def _unpack(self, result: Any, method: str, names: str) -> tuple[Any, ...]:
        if not isinstance(result, tuple) or len(result) != len(names.split()):
            raise FrameworkError(f"The {method} of {self.name} must return ({names}).")
        return result

    def _part(self, observation: Any, path: Path) -> Any:
        try:
            return reduce(getitem, path, observation)
        except (LookupError, TypeError):
            raise FrameworkError(
                f"{self.name} returned an observation without {'/'.join(map(str, path))}, which "
                "its single_observation_space has."
            ) from None

    def _batch(self, observation: Any, path: Path, key: str, size: int | None) -> Tensor:
        batch = self._tensor(self._part(observation, path), f"observation '{key}'")
        if batch.shape != (needed := (size or self.num_envs, *(self._shapes[path] or ()))):
            raise self._wrong_size(f"observation '{key}'", batch, needed)
        return batch

    def _column(self, values: Any, name: str, dtype: torch.dtype) -> Tensor:
        column = self._tensor(values, name)
        if column.shape not in ((self.num_envs,), (self.num_envs, 1)):
            raise self._wrong_size(name, column, (self.num_envs,))
        return column.to(dtype, copy=True).view(-1, 1)

    def _tensor(self, values: Any, name: str) -> Tensor:
        try:
            return _as_tensor(values).to(self.device)
        except (TypeError, ValueError) as error:
            raise FrameworkError(f"The {name} of {self.name} is no array: {error}") from None

    def _wrong_size(self, name: str, batch: Tensor, needed: tuple[int, ...]) -> FrameworkError:
        return FrameworkError(
            f"{self.name} returned {name} of shape {list(batch.shape)}, and a batch of "
            f"{needed[0]} members needs {list(needed)}."
        )


def _autoreset_mode(env: Any, config: EnvConfig) -> AutoresetMode:
    """A wrong guess would store wrong transitions without a sign, so there is none."""
    if config.autoreset_mode:
        return AutoresetMode[config.autoreset_mode.upper()]
    base, metadata = getattr(env, "unwrapped", env), getattr(env, "metadata", {})
    # ALE writes its own mode into the metadata of the base class, which others then inherit.
    declared = None if metadata is VectorEnv.metadata else metadata.get("autoreset_mode")
    declared = getattr(base, "autoreset_mode", None) or declared
    try:
        return AutoresetMode(declared)
    except ValueError:
        problem = f"the unknown autoreset mode {declared!r}" if declared else "no autoreset mode"
        raise ConfigError(
            f"{config.id} declares {problem}. Put a gymnasium.vector.AutoresetMode in its "
            "metadata['autoreset_mode'], or set env.autoreset_mode to next_step, same_step or "
            "disabled."
        ) from None


def _as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    if isinstance(values, np.ndarray) or not hasattr(values, "__dlpack__"):
        # torch takes neither read-only memory nor negative strides.
        return torch.from_numpy(np.require(values, requirements=["C", "W"]))
    return from_dlpack(values)


def _converter_to(array: Any) -> Callable[[Tensor], Any]:
    """A simulator takes its actions as the kind of array that it gives."""
    if isinstance(array, Tensor):
        return lambda tensor: tensor
    if hasattr(array, "__array_namespace__") and not isinstance(array, np.ndarray):
        return array.__array_namespace__().from_dlpack
    return lambda tensor: tensor.numpy(force=True)


def _nest(space: gym.Space[Any], parts: dict[Path, Any], path: Path = ()) -> Any:
    if isinstance(space, gym.spaces.Dict):
        return {name: _nest(item, parts, (*path, name)) for name, item in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_nest(item, parts, (*path, i)) for i, item in enumerate(space))
    return parts[path]
