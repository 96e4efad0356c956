"""What a timed row is made of."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import yaml

from benchmarks.speed.rows import Target, outcome

from .options import config_of


class Contender(NamedTuple):
    """A process with a clock. Its first round is a warm-up, and does not count."""

    command: list[str]  # for `python -m`
    untimed: int  # steps before the first round
    each_round: int  # steps
    work_per_step: float = 1  # in the row's units, such as updates
    peer: str | None = None  # the module that it needs


class Share(NamedTuple):
    """The time of `part` must be at least `share` of the time of `who`."""

    share: float
    part: str
    who: str

    def verdict(self, medians: dict[str, float], peers: Iterable[str]) -> str:
        if self.part not in medians:
            return f"not judged without {self.part}"
        share = medians[self.part] / medians[self.who]
        return f"updates fill {self.share:.0%}: {share:.0%}, {outcome(share >= self.share)}"


@dataclass(frozen=True)
class Row:
    work: str
    contenders: dict[str, Contender]
    targets: list[Target | Share]


def clocked_run(words: list[str], *wrappers: str) -> list[str]:
    """Our ordinary command, with `wrappers` and then the clock around each environment."""
    added = [{"_target_": name} for name in (*wrappers, "benchmarks.gpu.clock.Clocked")]
    listed = [*config_of(words).env.wrappers, *added]
    text = yaml.safe_dump(listed, default_flow_style=True, width=sys.maxsize).strip()
    return ["framework", *words, f"env.wrappers={text}"]


def updates_alone(command: list[str], learning_starts: int, per_step: int = 20) -> Contender:
    """So many updates for each step that acting hardly counts. A round is one step."""
    schedule = [f"algo.learning_starts={learning_starts}", f"algo.replay_ratio={per_step}"]
    return Contender([*command, *schedule], learning_starts + 1, 1, per_step)
