"""What every index answers: which rows are alive, where they lie, and which follows which.

A *stream* is one environment's rows in order. A *run* is a stretch of a stream with no break in it,
and no window leaves its run. Along a run, ids rise by `stride`; they are never reused.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sheeprl_buffers import checks
from sheeprl_buffers.aliases import Array, Batch

MAX_ID = 2**61


class Runs(NamedTuple):
    """A table of runs. Each stream's come oldest first."""

    stream: Array
    first: Array  # the id of its first row
    length: Array
    closed: Array  # whether it can grow no further
    age: Array  # of its last row: the larger, the older

    def select(self, which: Array) -> "Runs":
        return Runs(*(field[which] for field in self))

    def ids(self, stride: int) -> Array:
        return np.repeat(self.first, self.length) + joined_ranges(self.length) * stride

    def last(self, stride: int) -> Array:
        return self.first + (self.length - 1) * stride

    def oldest_first(self) -> Iterator[tuple[int, slice]]:
        """Each run's place in the table, and where its rows are among `ids`."""
        stops = self.length.cumsum()
        for run in (-self.age).argsort(kind="stable").tolist():
            yield run, slice(stops[run] - self.length[run], stops[run])


class Candidates(NamedTuple):
    """`size` rows to draw from. `pick` maps their ranks to ids, or to -1 for "draw again"."""

    size: int
    pick: Callable[[Array], Array]
    exact: bool = False  # whether every candidate begins as many rows as were asked for
    then: Callable[[Array], Array] | None = None  # turns the drawn ids into those that are served

    @classmethod
    def of_streams(
        cls, counts: Array, ids: Callable[[Array, Array], Array], exact: bool
    ) -> "Candidates":
        """`counts[env]` candidates of each stream, whose ids are `ids(envs, places)`."""
        bounds = counts.cumsum()

        def pick(ranks: Array) -> Array:
            envs = bounds.searchsorted(ranks, "right")
            return ids(envs, ranks - (bounds - counts)[envs])

        return cls(int(bounds[-1]), pick, exact)


class IncomingRows(NamedTuple):
    """Rows that come from another layout, one entry a row, stream after stream."""

    stream: Array
    run: Array  # equal where rows are continuous
    age: Array
    ends_episode: Array
    continues: Array  # whether the next add to its stream continues its run
    number: Array  # of its episode, or -1 if the source does not know

    def episodes(self) -> tuple[Array, Array]:
        """The last row and the length of each episode, or piece of one."""
        lasts = np.flatnonzero(self.ends_episode | (np.diff(self.run, append=-1) != 0))
        return lasts, np.diff(lasts, prepend=-1)


class Index(ABC):
    """Gives each row an id and a slot. It holds no rows, so it works with any storage."""

    by_episode: ClassVar[bool] = False  # whether each run is one episode
    in_order: ClassVar[bool] = True  # whether it knows which row follows which
    interleaved = False  # whether several processes have written parts of one episode
    stride = 1

    def __init__(self, size: int, n_envs: int, eviction: str) -> None:
        checks.check_positive(buffer_size=size, n_envs=n_envs)
        checks.check_choice(("oldest", "random"), eviction=eviction)
        self.size, self.n_envs, self.eviction = int(size), int(n_envs), eviction

    @property
    def layout(self) -> dict[str, Any]:
        """Two buffers with the same one can exchange their state slot for slot."""
        kind = "episodes" if self.by_episode else "ring"
        return {"kind": kind, "size": self.size, "n_envs": self.n_envs, "eviction": self.eviction}

    @property
    @abstractmethod
    def grid(self) -> tuple[int, int]:
        """The height and width of the storage that it needs."""

    @property
    @abstractmethod
    def n_stored(self) -> int:
        """Rows alive."""

    @property
    @abstractmethod
    def next_id(self) -> int:
        """A bound above every id issued so far."""

    def inherit_interleaving(self, source: "Index") -> None:
        """Rows that are out of order in `source` stay so when they are copied here."""
        if source.interleaved and self.by_episode:
            raise ValueError(
                "Several processes took turns inside an episode of these rows, so an "
                "EpisodeBuffer cannot take them. Use a ring."
            )
        self.interleaved |= source.interleaved

    def skipping(self, envs: Array) -> Array:
        """Whether each stream is in an episode whose rows are being dropped."""
        return np.zeros(len(envs), bool)

    @abstractmethod
    def slots(self, ids: Array) -> Array:
        """Where live rows lie in storage."""

    @abstractmethod
    def remaining(self, ids: Array) -> Array:
        """Rows from each id to the end of its run, itself included; 0 if it is not alive."""

    @abstractmethod
    def newest(self, envs: Array) -> Array:
        """The row that each stream's next one will follow, or -1."""

    def episode_numbers(self, ids: Array) -> Array:
        """For each live row, a number that is its episode's in any layout."""
        raise NotImplementedError

    def warn_of_skipped(self) -> None:  # noqa: B027 (only one kind of index skips rows)
        """Called once all is stored, since a warning may be set to raise."""

    def begins(self, ids: Array, span: int, pad: bool = False) -> Array:
        """Whether each id begins `span` continuous rows, or with `pad` a shorter episode."""
        return self.remaining(ids) >= span

    @abstractmethod
    def starts(self, span: int) -> Candidates:
        """Candidates that include every row that `begins` accepts, each once."""

    @abstractmethod
    def runs(self, newest: int | None = None) -> Runs:
        """Every run, stream after stream. It may leave out closed ones, but for the `newest`."""

    def runs_from(self, cursors: Array, limit: int) -> Runs:
        """The oldest runs with rows at or past their stream's cursor: `limit` or more if it can."""
        return self.runs()

    @abstractmethod
    def occupied(self) -> tuple[int, Array]:
        """Slots that cover the live rows: all below a bound, and a list of others."""

    def occupied_slots(self) -> Array:
        bound, others = self.occupied()
        return np.append(np.arange(bound), others)

    def live_ids(self) -> Array:
        """Oldest first, stream after stream."""
        return self.runs().ids(self.stride)

    @abstractmethod
    def clear(self, next_id: int = 0) -> None:
        """Forget every row. Later ids are new, and at least `next_id`."""

    @abstractmethod
    def fill_from(self, rows: IncomingRows, same_streams: bool) -> Array:
        """Fill a cleared index with the newest rows that fit. Returns ids, dead for the others.

        `same_streams` says that the rows' streams are this index's own environments.
        """

    @abstractmethod
    def state(self) -> Batch:
        """Everything that it knows, as flat int64 arrays."""

    @abstractmethod
    def load_state(self, state: Batch) -> None:
        """The reverse of `state`. Raises ValueError for one that no index could have had."""


def joined_ranges(lengths: Array) -> Array:
    """`0 .. length - 1` for each length, joined.

    >>> joined_ranges(np.array([2, 3]))
    array([0, 1, 0, 1, 2])
    """
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def in_range(values: Array, name: str, low: int, high: int, count: int | None = None) -> Array:
    """Return `values`, if each is from `low` to `high` and there are `count` of them."""
    if count not in (None, len(values)) or ((values < low) | (values > high)).any():
        raise ValueError(f"the table {name!r} is out of range")
    return values
