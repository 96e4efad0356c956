"""The source of an on-policy agent, which updates once on each full rollout."""

from collections.abc import Iterator
from typing import Any

import torch

from framework.agent import Agent, Rollouts, Tensors
from framework.collect.ragged_rollout import RaggedRollout
from framework.collect.rollout import BufferedRollout, Rollout
from framework.config.schema import Config
from framework.device.transfer import wait_for
from framework.errors import ConfigError
from framework.report.metrics import Stopwatch
from sheeprl_buffers import Buffer, EnvIndependentReplayBuffer, ReplayBuffer, SequentialReplayBuffer

_KEEP_ROWS_AS_GIVEN = (ReplayBuffer, SequentialReplayBuffer, EnvIndependentReplayBuffer)


class RolloutSource:
    """A `Source` with no warm-up and no schedule, whose rows are gone after their update."""

    def __init__(
        self,
        rollouts: Rollouts,
        config: Config,
        agent: Agent,
        buffer: Buffer,
        device: torch.device,
        watch: Stopwatch,
        is_ragged: bool,
    ) -> None:
        is_own_class, n_rows = type(buffer) not in _KEEP_ROWS_AS_GIVEN, rollouts.steps + 1
        self.store: Rollout | RaggedRollout
        if is_ragged and is_own_class:
            raise ConfigError(
                f"{config.env.id} resets a member in the step that ends its episode. Its rollouts "
                f"cannot pass through {type(buffer).__name__}, so use buffer=replay."
            )
        if is_ragged:
            self.store = RaggedRollout(buffer, n_rows, device, agent.ranks)
        else:
            kind = BufferedRollout if config.actors.count or is_own_class else Rollout
            self.store = kind(buffer, n_rows, device)
        self.first_update_step = rollouts.steps * buffer.n_envs * agent.ranks.count
        self._total_steps, self._device, self._watch = agent.settings.total_steps, device, watch

    def batches(self, step: int, updates: int) -> Iterator[Tensors]:
        if self.store.is_full:
            rollout = self.store.take()
            self._watch.lap("sample")
            yield rollout
            wait_for(self._device)  # as acting is about to

    def write_back(self, new_values: Tensors) -> None: ...

    def progress(self, step: int) -> float:
        """It stops a rollout short of 1, or the last would be learnt at a rate annealed to 0."""
        return min(step, max(self._total_steps - self.first_update_step, 0)) / self._total_steps

    def acts_at_random(self, step: int) -> bool:
        return False

    def begin_warm_up(self, step: int, rows_given: int = 0) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def pending_state(self) -> dict[str, Any]:
        return {}

    def load_pending_state(self, state: dict[str, Any]) -> None: ...
