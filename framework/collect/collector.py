"""The feed that steps the environments and lets the agent act, in this process."""

from typing import Any

import numpy as np
import torch

from framework.agent import Agent
from framework.collect.finite import FiniteCheck
from framework.collect.legality import LegalityCheck
from framework.collect.player import Decision, Player
from framework.collect.store import Rows, Store
from framework.device.transfer import namespace, wait_for
from framework.envs.protocol import Columns, Envs, Episodes, Restored
from framework.envs.requests import Request
from framework.envs.watchdog import HangError
from framework.errors import ConfigError
from framework.report.metrics import Stopwatch
from framework.spaces.observations import MASK

_HUNG = -(2**40)  # in place of a rank's count of transitions, so that the sum tells the others


class Collector:
    """A `Feed`. `advance` starts the next row of each environment; `act_and_store` finishes it."""

    def __init__(
        self, envs: Envs, agent: Agent, store: Store, device: torch.device, watch: Stopwatch
    ) -> None:
        self.step = 0
        self._envs, self._agent, self._store = envs, agent, store
        self._device, self._watch = device, watch
        self._is_on_host = device.type == "cpu"
        self._player = Player(agent, len(envs.indices), device)
        self._finite = FiniteCheck(envs.indices)
        mask = agent.spaces.action_mask
        self._legality = LegalityCheck(mask, agent, envs.indices) if mask else None
        self._rows: Columns = {}  # the newest, without their actions
        self._last_rows: Columns | None = None  # that came with them
        self._actions: Any = np.zeros((len(envs.indices), agent.spaces.actions.size), np.float32)

    def start_at(self, step: int) -> None:
        self.step = step

    def advance(self) -> Episodes:
        """Take the pending actions. Returns the episodes that ended.

        If an environment hangs, every rank raises, and can still be saved at the step before.
        """
        ranks, hang = self._agent.ranks, None
        try:
            rows, transitions, episodes, last_rows = self._envs.step(self._actions)
        except HangError as error:
            transitions, hang = _HUNG, error
        if (transitions := ranks.add_up(transitions)) < 0:
            if not hang:
                self._envs.undo_step()
            raise next(filter(None, ranks.gather(hang)))
        self.step += transitions
        self._confirm_checks()  # of the step before, which the device has long finished
        for checked in filter(None, (last_rows, rows)):
            self._finite.check(checked, "Environment {env} returned", self.step)
        if self._legality:
            rows = self._legality.checked(rows, f"step {self.step}")
            last_rows = last_rows and self._legality.opened(last_rows)
        self._rows, self._last_rows = rows, last_rows
        self._player.observe(rows)
        return episodes

    def act_and_store(self, at_random: bool) -> None:
        if not (self._is_on_host or isinstance(self._rows["is_first"], torch.Tensor)):
            wait_for(self._device)  # acting would, and that time is the last update's
        self._watch.lap("update")
        rows = self._act(at_random)
        if self._last_rows:
            rows = rows._replace(last=self._complete(self._last_rows, rows))
        self._watch.lap("act")
        self._store.add(rows)
        if self._store.is_full:
            self._confirm_checks()
        self._watch.lap("store")

    def after_updates(self, count: int) -> None:
        self._store.after_updates(self._act)
        self._watch.lap("act")

    def ask_envs(self, request: Request) -> list[Any]:
        return self._envs.ask(request)

    def state_dict(self) -> dict[str, Any]:
        self._confirm_checks()
        own = {"actor": self._player.state_dict(), "actions": self._actions}
        return self._envs.state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> list[Restored]:
        self._player.load_state_dict(state["actor"])
        self._actions = state["actions"]
        return self._envs.load_state_dict(state)

    def close(self) -> None:
        self._envs.close()

    def _confirm_checks(self) -> None:
        self._finite.confirm()
        if self._legality:
            self._legality.confirm()

    def _act(self, at_random: bool = False) -> Rows:
        """Choose the actions that the next `advance` takes. An episode's last row gets zeros."""
        rows, decision = self._rows, self._player.act(explore=True)
        actions = self._random_like(decision.actions) if at_random else decision.actions
        source = "For environment {env}, the agent returned"
        self._finite.check({"actions": actions}, source, self.step)
        if self._legality:
            self._legality.check_actions(rows, actions, f"step {self.step}")
        if clash := rows.keys() & decision.extras.keys():
            raise ConfigError(f"The agent stores {sorted(clash)}, and so does the environment.")
        ended = rows["terminated"] | rows["truncated"]
        if isinstance(actions, torch.Tensor):
            self._actions = actions.masked_fill(ended, 0)
        else:
            self._actions = np.where(ended, np.float32(0), actions)
        return Rows(rows | {"actions": self._actions}, self._player.stacks, decision)

    def _random_like(self, actions: Any) -> Any:
        layout, n = self._agent.spaces.actions, self._agent.spaces.actions.n_continuous
        uniform: Any
        drawn: Any
        if isinstance(actions, torch.Tensor):
            uniform = torch.rand_like(actions)
            counts = torch.tensor(layout.categories).to(actions.device, non_blocking=True)
            drawn = torch.cat([2 * uniform[:, :n] - 1, (uniform[:, n:] * counts).floor()], 1)
        else:
            drawn = layout.from_uniform(uniform := np.random.random(actions.shape))
        if mask := self._agent.spaces.action_mask:
            drawn[:, n:] = mask.choose(self._rows[MASK], uniform[:, n:])
        return drawn

    def _complete(self, last_rows: Columns, after: Rows) -> Rows:
        """Give last rows the columns that the rows `after` them have."""
        stacks, extras = self._player.look_back(last_rows, with_extras=bool(after.decision.extras))
        actions = namespace(self._actions).zeros_like(self._actions)
        return Rows(last_rows | {"actions": actions}, stacks, Decision(actions, {}, extras))
