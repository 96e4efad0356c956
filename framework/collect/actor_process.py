"""What one actor does, and the messages between it and the learner."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from framework.agent import Rollouts, Tensors, make_agent
from framework.collect.collector import Collector
from framework.collect.store import Rows
from framework.config.schema import Config
from framework.distributed.processes import Channel
from framework.envs.factory import make_envs
from framework.envs.protocol import Episodes, Restored, join_episodes
from framework.envs.requests import Request
from framework.envs.watchdog import HangGuard
from framework.report.metrics import Stopwatch
from framework.spaces import Spaces
from framework.spaces.observations import Arrays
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
    """What an actor has done since its last report."""

    rows: int = 0
    steps: int = 0
    episodes: Episodes = field(default_factory=dict)
    version: int = 0
    unstored: list[Arrays] = field(default_factory=list)  # its rows, if no buffer is shared


class Pause(NamedTuple):
    """Drop the rows still ordered, report, and answer with the state.

    Or else, load `state`, or answer with what the environments say to `request`.
    """

    state: dict[str, Any] | None = None
    request: Request | None = None


class Post(NamedTuple):
    """Where one actor works."""

    rank: int
    device: torch.device
    guards: dict[int, HangGuard]  # for each of its environments, by index
    buffer: Buffer | None  # the rank's, if processes can share it


class _ActorStore:
    """A `Store` that writes to the shared buffer, or else keeps the rows for the next report."""

    is_full = False

    def __init__(self, post: Post, stacked: bool) -> None:
        self._buffer, self._envs, self._stacked = post.buffer, list(post.guards), stacked
        self._unstored: list[Arrays] = []

    def add(self, rows: Rows) -> None:
        arrays = rows.arrays(self._stacked)
        if self._buffer is None:
            self._unstored.append({key: column.copy() for key, column in arrays.items()})
        else:
            self._buffer.store(_envs=self._envs, **arrays)

    def take_unstored(self) -> list[Arrays]:
        taken, self._unstored = self._unstored, []
        return taken

    # The learner's own store does the rest.
    def after_updates(self, act_again: Callable[[], Rows]) -> None: ...

    def truncate_episodes(self) -> None: ...

    def write_to_buffer(self) -> None: ...

    def read_from_buffer(self) -> None: ...


def act_for_learner(
    channel: Channel, config: Config, spaces: Any, weights: Tensors, post: Post
) -> None:
    """Step the environments of `post` as far as ordered, until the learner hangs up."""
    torch.set_num_threads(1)
    envs, guards = list(post.guards), list(post.guards.values())
    spaces = Spaces.from_state_dict(spaces, config.env)
    with closing(make_envs(config, spaces, envs, post.rank, guards)) as environments:
        if post.device.type == "cuda":
            torch.cuda.set_device(post.device)  # checkpoints hold the current one's generator
        agent = make_agent(config.algo, spaces)
        agent.to(post.device).eval().rows_lag = True
        randomness.seed(randomness.derive(config.seed, "actors", envs[0], post.rank))
        store = _ActorStore(post, stacked=isinstance(agent.learns_from, Rollouts))
        collector = Collector(environments, agent, store, post.device, Stopwatch())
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
                report.unstored += store.take_unstored()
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
