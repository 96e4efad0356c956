"""What a row of the benchmark is made of.

The peers' Python imports every module that holds rows, so such a module imports only NumPy and the
standard library at its top, and each contender imports what it measures.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

# It gets an empty folder and a process of its own, and yields the seconds of one round after
# another for as long as it is asked. No other contender runs while it does.
Contender = Callable[[Path], Iterator[float]]


class Target(NamedTuple):
    """`who` must be `ratio` times as fast as `against`, which by default is the fastest peer."""

    ratio: float
    against: str | None = None
    who: str = "ours"

    def verdict(self, medians: dict[str, float], peers: Iterable[str]) -> str:
        timed = medians.keys() & peers
        against = self.against or min(timed, key=medians.__getitem__, default="a peer")
        if against not in medians:
            return f"not judged without {against}"
        ratio = medians[against] / medians[self.who]
        result = outcome(ratio >= self.ratio)
        if self.ratio < 1:
            return f"within {1 / self.ratio:.3g}x of {against}: {1 / ratio:.2f}x, {result}"
        return f"{self.ratio:g}x {against}: {ratio:.2f}x, {result}"


def outcome(is_met: bool) -> str:
    return "met" if is_met else "**not met**"


@dataclass(frozen=True)
class Row:
    work: str
    ours: dict[str, Contender]  # these run in this project's Python
    peers: dict[str, Contender]  # and these in the peers'
    targets: list[Target]
    rounds: int = 15
