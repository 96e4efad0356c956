"""The members of one batched simulator: `env.vector=True`, or a factory that takes `num_envs`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from gymnasium.vector import AutoresetMode

from framework.config.schema import Config
from framework.envs.batched.autoreset import Autoreset
from framework.envs.batched.episodes import EpisodeStatistics
from framework.envs.batched.simulator import Simulator
from framework.envs.batched.state import SimulatorState
from framework.envs.protocol import Restored, Step
from framework.envs.requests import Request
from framework.envs.watchdog import HangError, HangGuard, close_guarded
from framework.errors import ConfigError
from framework.state import randomness

log = logging.getLogger(__name__)


class BatchedEnvs:
    """`Envs` whose rows are arrays if the simulator's are NumPy's, and else tensors on its device.

    Attributes:
        is_only_instance: The process can have no second simulator.
        needs_reset: The next step starts a new episode in every member.
    """

    def __init__(self, config: Config, rank: int, device: torch.device) -> None:
        self.indices, self._seed, self._rank = range(config.env.num_envs), config.seed, rank
        of_rank = f" of rank {rank}" if config.fabric.world_size > 1 else ""
        self.guard = HangGuard(f"The simulator{of_rank}")
        self._n_steps, self.needs_reset, self._is_closed = 0, True, False
        self.is_only_instance = config.env.single_instance
        arguments = config.env, self._next_seed(), device, config.env.capture_video
        self.simulator = self.guard.call(Simulator, *arguments, timed=False)
        if self.simulator.num_envs != config.env.num_envs:
            self.close()
            raise ConfigError(
                f"'env.num_envs' is {config.env.num_envs}, and {config.env.id} made a simulator "
                f"of {self.simulator.num_envs} members."
            )
        self.gives_last_rows = self.simulator.mode is not AutoresetMode.NEXT_STEP
        self._autoreset = Autoreset(self.simulator, warns=rank == 0)
        self._statistics = EpisodeStatistics(len(self.indices), not self.gives_last_rows)
        self._state = SimulatorState(self.simulator.env)
        self._assignments: dict[str, Request] = {}  # by callbacks, the last to each attribute
        self._last_step: Step | None = None
        self._pending_step: Step | None = None  # taken already, for the next `step` to return

    def step(self, actions: Any) -> Step:
        step, self._pending_step = self._pending_step, None
        self._last_step = step or (self._reset() if self.needs_reset else self._step(actions))
        return self._last_step

    def undo_step(self) -> None:
        self._pending_step = self._last_step

    def ask(self, request: Request) -> list[Any]:
        answer = self.guard.call(request.apply, self.simulator.env)
        if request.kind == "set":
            self._assignments[request.name] = request
        return [answer]

    @contextmanager
    def lending(self) -> Iterator[Simulator]:
        """Lend the simulator to an evaluation. Unless it can be restored, it then `needs_reset`."""
        can_restore = not (self._state.unsaved or self.needs_reset)
        saved = self.guard.call(self._state.capture) if can_restore else None
        self.needs_reset = True
        try:
            yield self.simulator
        finally:
            if saved and not self.guard.hang:
                self.guard.call(self._state.load, saved)
                self.needs_reset = False

    def state_dict(self) -> dict[str, Any]:
        saved = None
        if not (self._state.unsaved or self.needs_reset or self.guard.hang):
            try:
                saved = self.guard.call(self._state.capture)
            except HangError as error:
                log.warning("%s It was being saved, and the checkpoint lacks it.", error)
        return {
            "simulator": saved,
            "n_steps": self._n_steps,
            "autoreset": self._autoreset.state_dict(),
            "statistics": self._statistics.state_dict(),
            "ahead": self._pending_step and tuple(self._pending_step),
            "assignments": list(map(tuple, self._assignments.values())),
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[Restored]:
        self._n_steps = state["n_steps"]
        self._statistics.load_state_dict(state["statistics"])
        for assignment in state.get("assignments", ()):
            self.ask(Request._make(assignment))
        return [self._restore(state)] * len(self.indices)

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            close_guarded(self.guard.name, self.simulator.close)

    def _reset(self) -> Step:
        rows = self.guard.call(self._autoreset.reset, self._next_seed())
        self._statistics.drop_open_episodes()
        self.needs_reset = False
        return Step(rows, 0, self._statistics.pop())

    def _step(self, actions: Any) -> Step:
        outcome = self.guard.call(self._autoreset.step, actions)
        self._n_steps += 1
        self._statistics.catch_up()
        transitions = len(self.indices) - self._statistics.n_resetting
        self._statistics.add(outcome.episode)
        return Step(outcome.rows, transitions, self._statistics.pop(), outcome.last_rows)

    def _restore(self, state: dict[str, Any]) -> Restored:
        if not self._n_steps and state["simulator"] is None:
            return Restored(True, "to their start")
        if unsaved := self._state.unsaved:
            return Restored(False, f"{', '.join(unsaved)} has no state_dict and load_state_dict")
        if state["simulator"] is None:
            return Restored(False, "the checkpoint lacks the simulator, which had hung")
        # Much of a simulator exists only after a reset.
        self.guard.call(self._autoreset.reset, self._next_seed())
        self.guard.call(self._state.load, state["simulator"])
        self._autoreset.load_state_dict(state["autoreset"])
        self.needs_reset = False
        if state["ahead"]:
            step, own = Step(*state["ahead"]), self.simulator.own
            last_rows = step.last_rows and own(step.last_rows)
            self._pending_step = step._replace(rows=own(step.rows), last_rows=last_rows)
        return Restored(True, "from the simulator's state")

    def _next_seed(self) -> int:
        """A reset in the middle of a run must not bring back the episodes of its start."""
        return randomness.derive(self._seed, "environments", self._n_steps, self._rank)
