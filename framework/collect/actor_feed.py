"""The feed whose rows come from actors: processes that step environments and act on their own."""

import logging
import math
from collections import deque
from typing import Any

import numpy as np
import torch

from framework.agent import Agent, Tensors
from framework.collect.actor_process import Order, Pause, Post, Report, act_for_learner
from framework.collect.rollout import BufferedRollout
from framework.collect.store import Store
from framework.config.schema import Config
from framework.distributed.processes import Child, poll_children, shut_down
from framework.envs.definitions import WithDefinitions
from framework.envs.protocol import Episodes, Restored
from framework.envs.requests import Request
from framework.envs.watchdog import HangError, HangGuard
from framework.errors import ActorError, FrameworkError
from framework.report.metrics import Stopwatch
from framework.system.capacity import require_shared_memory
from sheeprl_buffers import Buffer, EpisodeBuffer

log = logging.getLogger(__name__)

_REPORTS_A_ROLLOUT = 8
_FAILED = -(2**40)  # in place of a rank's count of steps, so that the sum tells the others


def can_share(cls: type[Buffer], config: Config) -> bool:
    """Whether actors write to such a buffer themselves. If not, they send the learner the rows."""
    has_large_index = issubclass(cls, EpisodeBuffer)
    has_large_index |= "WithoutReplacement" in str(config.buffer.sampler)
    return not (has_large_index or config.buffer.device)


class _Actor(Child):
    """An actor's process, and what the learner knows of it."""

    rows_missing = 0  # that the present rollout still needs from it
    rows_ordered = 0  # that it was asked for, and the loop has not counted yet
    version = 0  # of the weights, as far as the loop has heard
    error: FrameworkError | None = None
    guards: dict[int, HangGuard]  # for each of its environments, by index


class ActorFeed:
    """A `Feed` that asks each actor for a number of rows.

    A step counts, and earns updates, once it is reported, so the learner cannot run ahead. Nor
    can an actor: no more than `actors.lead` rows, or one rollout, are ever ordered.

    Each rank has actors of its own. In each iteration, every rank counts at most one report.
    """

    def __init__(
        self, config: Config, agent: Agent, buffer: Buffer, store: Store, watch: Stopwatch
    ) -> None:
        self.step = 0
        self._config, self._agent, self._watch = config.actors, agent, watch
        self._buffer, self._ranks = buffer, agent.ranks
        self._rollout = store if isinstance(store, BufferedRollout) else None
        self._rollout_rows = self._rollout.n_rows if self._rollout else 0
        self._weights = _room_for_weights(agent)
        self._version, self._updates_unshared = 0, math.inf
        self._reports: deque[tuple[_Actor, Report]] = deque()
        self._actors: list[_Actor] = []
        self._has_raised = False
        work = WithDefinitions(act_for_learner, config)
        device = torch.empty(0, device=config.actors.device).device  # `cuda` is this rank's GPU
        shared = buffer if can_share(type(buffer), config) else None
        of_rank = f" of rank {self._ranks.index}" * (self._ranks.count > 1)
        for i, share in enumerate(np.array_split(range(buffer.n_envs), config.actors.count)):
            guards = {
                env: HangGuard(f"Environment {env}{of_rank}", remote=True) for env in share.tolist()
            }
            post = Post(self._ranks.index, device, guards, shared)
            arguments = config, agent.spaces.state_dict(), self._weights, post
            self._actors.append(actor := _Actor(f"Actor {i}{of_rank}", work, *arguments))
            actor.rows_missing, actor.guards = self._rollout_rows, guards

    def start_at(self, step: int) -> None:
        self.step = step

    def advance(self) -> Episodes:
        """If an actor has failed, every rank raises, and can still be saved."""
        while not (self._reports or self._failure()) and any(a.rows_ordered for a in self._actors):
            self._listen(self._actors)
        failure, steps = self._failure(), self._reports[0][1].steps if self._reports else 0
        if (steps := self._ranks.add_up(_FAILED if failure else steps)) < 0:
            self._has_raised = True
            raise next(filter(None, self._ranks.gather(failure)))
        self.step += steps
        if not self._reports:
            return {}
        actor, report = self._reports.popleft()
        actor.rows_ordered -= report.rows
        actor.rows_missing -= report.rows
        actor.version = max(actor.version, report.version)
        return report.episodes

    def act_and_store(self, at_random: bool) -> None:
        """Order more rows, and pass on new weights."""
        if self._rollout and not self._ranks.add_up(sum(a.rows_missing for a in self._actors)):
            self._rollout.complete()
            for actor in self._actors:  # the ring keeps the row that opens the next rollout
                actor.rows_missing = self._rollout_rows - 1
        if self._reports and not self._reports[0][1].rows:
            return  # steps from before a resume are still to be counted, and use up the lead
        has_new_weights = self._share_weights()
        every = max(self._rollout_rows // _REPORTS_A_ROLLOUT, 1)
        for actor in self._actors:
            wanted = actor.rows_missing if self._rollout else self._config.lead
            rows = max(wanted - actor.rows_ordered, 0)
            if rows or has_new_weights:
                actor.send(Order(rows, every, at_random, self._agent.progress, self._version))
                actor.rows_ordered += rows
        self._watch.lap("act")

    def after_updates(self, count: int) -> None:
        self._updates_unshared += math.inf if self._rollout else count

    def ask_envs(self, request: Request) -> list[Any]:
        answers = self._pause(Pause(request=request))
        if failure := self._failure():
            self._has_raised = True
            raise failure
        return [answer for of_actor in answers for answer in of_actor]

    def state_dict(self) -> dict[str, Any]:
        """The actors stand still until the next order, so that the buffer agrees with it."""
        states = self._pause(Pause())
        for actor in self._actors:
            if actor.error and not self._has_raised:  # this may be the run's last checkpoint
                log.warning("The checkpoint lacks the environments of an actor. %s", actor.error)
        uncounted = [(report.steps, report.episodes) for _, report in self._reports]
        return {"actors": states, "uncounted": uncounted}

    def load_state_dict(self, state: dict[str, Any]) -> list[Restored]:
        for steps, episodes in state["uncounted"]:
            self._reports.append((self._actors[0], Report(0, steps, _by_metric(episodes), 0)))
        results = []
        for actor, saved in zip(self._actors, state["actors"], strict=True):
            if saved is None:
                results += [Restored(False, "their actor had failed")] * len(actor.guards)
            else:
                actor.send(Pause())  # a large message would block while a constructor hangs
                self._answer(actor)
                actor.send(Pause(saved))
                results += self._answer(actor) or []
        if failure := self._failure():
            raise failure
        return results

    def close(self) -> None:
        shut_down(self._actors, patience=5)

    def _pause(self, message: Pause) -> list[Any]:
        """Each actor's answer. They drop the rows that are still ordered."""
        for actor in self._actors:
            actor.send(message)
        answers = [self._answer(actor) for actor in self._actors]
        for actor in self._actors:
            actor.rows_ordered = sum(report.rows for who, report in self._reports if who is actor)
        return answers

    def _share_weights(self) -> bool:
        is_due = self._updates_unshared >= self._config.refresh_every
        if not is_due or any(actor.version < self._version for actor in self._actors):
            return False
        current = self._agent.state_dict()
        for key, shared in self._weights.items():
            shared.copy_(current[key])
        self._version, self._updates_unshared = self._version + 1, 0
        return True

    def _listen(self, actors: list[_Actor]) -> Any:
        """Queues reports, notes failures, and returns any other message."""
        for actor, message in poll_children(actors).items():
            if isinstance(message, Report):
                while message.unstored:
                    self._buffer.store(_envs=list(actor.guards), **message.unstored.pop(0))
                self._reports.append((actor, message))
            elif isinstance(message, FrameworkError):
                actor.error = message
            else:
                return message
        for actor in actors:
            if hang := next((guard.hang for guard in actor.guards.values() if guard.hang), None):
                actor.kill()
                actor.error = hang
        return None

    def _answer(self, actor: _Actor) -> Any:
        answer = None
        while answer is None and actor.error is None:
            answer = self._listen([actor])
        return answer

    def _failure(self) -> FrameworkError | None:
        for actor in self._actors:
            if isinstance(actor.error, HangError):
                return actor.error
            if actor.error:
                text, name = str(actor.error), actor.name
                return ActorError(text if text.startswith(name) else f"{name} failed: {text}")
        return None


def _by_metric(episodes: Episodes | list[dict[str, float]]) -> Episodes:
    """Older checkpoints have a dict for each episode."""
    if isinstance(episodes, dict):
        return episodes
    keys = dict.fromkeys(key for episode in episodes for key in episode)
    return {key: [episode[key] for episode in episodes if key in episode] for key in keys}


def _room_for_weights(agent: Agent) -> Tensors:
    weights = {k: v for k, v in agent.state_dict().items() if isinstance(v, torch.Tensor)}
    size = sum(weight.nbytes for weight in weights.values())
    require_shared_memory(size, "Actors get their weights")
    return {
        k: torch.empty_like(weight, device="cpu").share_memory_() for k, weight in weights.items()
    }
