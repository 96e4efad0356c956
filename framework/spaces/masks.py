"""`env.action_mask`: which options of the discrete choices are legal in a row."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from operator import getitem, or_
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray

from framework.errors import ConfigError, FrameworkError, suggest
from framework.spaces.actions import Actions
from framework.spaces.observations import parts_under, without_tensors


class ActionMask:
    """A row's mask is bool `[size]`: the options of the first choice, then those of the next.

    The methods for a batch of masks take arrays or tensors, and never wait for a device.

    Attributes:
        key: The environment's name for the mask.
        parts: The spaces in the observation that hold it, by path. If none do, it is in `info`.
    """

    def __init__(self, key: str, observation_space: gym.Space[Any], actions: Actions) -> None:
        if not actions.categories:
            raise ConfigError(
                f"'env.action_mask' is for discrete actions, and these are {actions}."
            )
        self.key, self.parts = key, parts_under(observation_space, key)
        self.size, self._actions = sum(actions.categories), actions
        self._choices = [slice(*ends) for ends in pairwise([0, *accumulate(actions.categories)])]
        shapes = [part.shape for part in self.parts.values()]
        if None in shapes or (shapes and sum(map(np.prod, shapes)) != self.size):  # type: ignore[arg-type]
            spaces = ", ".join(map(str, self.parts.values()))
            raise ConfigError(f"'env.action_mask': '{key}' is {spaces}. {self._needs()}")

    def read(self, observation: Any, info: Any, is_last: bool = False) -> NDArray[np.bool_]:
        """One environment's mask. An episode's last `info` need not have one."""
        if self.parts:
            try:
                return self.convert([reduce(getitem, path, observation) for path in self.parts])
            except (LookupError, TypeError):
                raise FrameworkError(f"The observation lacks its mask, '{self.key}'.") from None
        if info.get(self.key) is None and not is_last:
            raise self.missing_from(info)
        return self.convert(info.get(self.key))

    def convert(self, value: Any) -> NDArray[np.bool_]:
        """One mask, from an array or from one array for each choice. None allows nothing."""
        if value is None:
            return np.zeros(self.size, bool)
        return self.join([_flat(without_tensors(value))[None]])[0]

    def join(self, parts: Sequence[Any]) -> Any:
        """A batch of masks, from its parts `[batch, ...]`. Only those on the host are checked."""
        xp = _namespace(parts[0])
        values = xp.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)
        if values.shape[1] != self.size:
            raise FrameworkError(
                f"The action mask '{self.key}' has {values.shape[1]} values. {self._needs()}"
            )
        if values.dtype == xp.bool:
            return values
        mask = values == 1
        if (xp is np or values.is_cpu) and (is_odd := ~mask & (values != 0)).any():
            odd = values[is_odd].tolist()[0]
            raise FrameworkError(f"The action mask '{self.key}' holds {odd!r}. {self._needs()}")
        return mask

    def missing_from(self, info: Mapping[str, Any]) -> ConfigError:
        return ConfigError(
            f"'env.action_mask': '{self.key}' is in neither the observation nor `info`. Each reset "
            f"and step must give it. {suggest(self.key, info.keys() - {self.key})}".rstrip()
        )

    def allows_nothing(self, masks: Any) -> Any:
        """`[batch, 1]`: whether some choice has no legal option."""
        return reduce(or_, (~masks[:, choice].any(1) for choice in self._choices))[:, None]

    def forbids(self, masks: Any, actions: Any) -> Any:
        """`[batch, 1]`: whether the agent's flat actions take an option that is not legal."""
        options = _namespace(masks).arange(max(self._actions.categories), device=masks.device)
        taken = [
            options[:count] == actions[:, i, None]
            for i, count in enumerate(self._actions.categories, self._actions.n_continuous)
        ]
        return self.allows_nothing(masks & _namespace(masks).concatenate(taken, axis=1))

    def choose(self, masks: Any, uniform: Any) -> Any:
        """Uniformly random legal options `[batch, choices]`, from as many numbers in [0, 1)."""
        counts = [masks[:, choice].cumsum(1) for choice in self._choices]
        chosen = [(n <= uniform[:, i, None] * n[:, -1:]).sum(1) for i, n in enumerate(counts)]
        return _namespace(masks).stack(chosen, 1)

    def _needs(self) -> str:
        return (
            f"It needs {self.size}, one for each option of the actions ({self._actions}): true or "
            "1 if that is legal, and false or 0 if not."
        )


def _flat(value: Any) -> NDArray[Any]:
    if isinstance(value, list) and not all(map(np.isscalar, value[:1])):
        return np.concatenate([_flat(part) for part in value])
    return np.ravel(value)


def _namespace(array: Any) -> Any:
    return torch if isinstance(array, torch.Tensor) else np
