"""What one actor does, and the messages between it and the learner."""

from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from framework.agent import Rollouts, Tensors, make_agent
from framework.collect.collector import Collector
from framework.collect.store import ReplayStore, Rows
from framework.config.schema import Config
from framework.distributed.processes import Channel
from framework.envs.factory import make_envs
from framework.envs.protocol import Episodes, Restored, join_episodes
from framework.envs.requests import Request
from framework.envs.watchdog import HangGuard
from framework.report.metrics import Stopwatch
from framework.spaces import Spaces
from framework.state import plain, randomness
from sheeprl_buffers import Buffer


class Order(NamedTuple):
    """The learner asks an actor for a number of rows, which limits how far it runs ahead."""

    rows: int  # write this many more for each environment
    report_every: int
    at_random: bool
    progress: float
    version: int  # of the shared weights, which stay as they are until all actors have them


@dataclass
class Report:
    """What an actor has written to the buffer since its last report."""

    rows: int = 0
    steps: int = 0
    episodes: Episodes = field(default_factory=dict)
    version: int = 0


class Pause(NamedTuple):
    """Drop the rows still ordered, report, and answer with the state.

    Or else, load `state`, or answer with what the environments say to `request`.
    """

    state: dict[str, Any] | None = None
    request: Request | None = None


class _SharedStore(ReplayStore):
    """An actor's own environments in the buffer that all share. Rollouts keep their stacks."""

    def __init__(self, buffer: Buffer, envs: list[int], stacked: bool) -> None:
        super().__init__(buffer)
        self._envs, self._stacked = envs, stacked

    def add(self, rows: Rows) -> None:
        self._buffer.store(_envs=self._envs, **rows.arrays(self._stacked))


def act_for_learner(
    channel: Channel,
    config: Config,
    spaces: Any,
    guards: dict[int, HangGuard],
    weights: Tensors,
    buffer: Buffer,
) -> None:
    """Step the environments that `guards` has as far as ordered, until the learner hangs up."""
    torch.set_num_threads(1)
    envs = list(guards)
    spaces = Spaces.from_state_dict(spaces, config.env)
    with closing(make_envs(config, spaces, envs, guards=list(guards.values()))) as environments:
        device = torch.device(config.actors.device)
        agent = make_agent(config.algo, spaces)
        agent.to(device).eval().rows_lag = True
        randomness.seed(randomness.derive(config.seed, "actors", envs[0]))
        store = _SharedStore(buffer, envs, stacked=isinstance(agent.learns_from, Rollouts))
        collector = Collector(environments, agent, store, device, Stopwatch())
        rows_left, version, report = 0, 0, Report()
        for message in iter(channel.receive, None):
            if isinstance(message, Order):
                if message.version != version:
                    agent.load_state_dict(weights, strict=False)  # they are only the tensors
                rows_left, version = rows_left + message.rows, message.version
                agent.progress = message.progress
            else:
                if report.rows:
                    channel.send(report)
                rows_left, report = 0, Report()
                channel.send(_answer(collector, message))
            while rows_left and not channel.pipe.poll():
                before = collector.step
                report.episodes = join_episodes(report.episodes, collector.advance())
                collector.act_and_store(message.at_random)
                report.steps += collector.step - before
                report.rows, report.version, rows_left = report.rows + 1, version, rows_left - 1
                if not rows_left or report.rows >= message.report_every:
                    channel.send(report)
                    report = Report()


def _answer(collector: Collector, pause: Pause) -> Any:
    if pause.request:
        return collector.ask_envs(pause.request)
    return _load(collector, pause.state) if pause.state else _save(collector)


def _save(collector: Collector) -> dict[str, Any]:
    state = {"collector": collector.state_dict(), "random": randomness.capture()}
    plain.encode(state)  # for its refusal of what no checkpoint can hold
    return state | {"step": collector.step}


def _load(collector: Collector, state: dict[str, Any]) -> list[Restored]:
    results = collector.load_state_dict(state["collector"])
    collector.start_at(state["step"])
    randomness.restore(state["random"])
    return results
