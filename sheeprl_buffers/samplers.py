"""The samplers that every buffer class has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np

from . import checks, draws, neighbours
from .aliases import Array, Batch, Sample
from .draws import Test
from .errors import NotEnoughData
from .index import Pool
from .neighbours import END_FLAGS
from .parts import in_turn
from .rows import Rows, unflatten
from .tensors import Device, get_tensors


class Samplers(Rows, ABC):
    """A sampler that draws adds meta fields and, with priorities, `_weights`, as `[batch, ...]`.

    Each raises `NotEnoughData` while it has nothing to give.

    >>> from sheeprl_buffers import ReplayBuffer
    >>> buffer = ReplayBuffer(8, obs_keys=["x"], seed=0)
    >>> buffer.store_episode([{"x": [1, 2, 3]}, {"x": [4]}])
    >>> buffer.sample_recent(2)["x"].tolist()
    [[3], [4]]
    >>> sorted(set(map(tuple, buffer.sample_history(99, length=3)["x"].T.tolist())))
    [(0, 0, 1), (0, 0, 4), (0, 1, 2), (1, 2, 3)]
    >>> pairs = buffer.sample_pairs(99, length=3)
    >>> np.unique([pairs["x"], pairs["_offsets"], pairs["future_x"]], axis=1).T.tolist()
    [[1, 0, 1], [1, 1, 2], [1, 2, 3]]
    >>> buffer.get_all_data()["x"].tolist(), buffer.sample_episodes(5)["_lengths"].shape
    ([[1, 2, 3], [4, 0, 0]], (5,))
    """

    @in_turn
    def sample_transitions(self, batch_size: int, n_step: int = 1, gamma: float = 0.99) -> Sample:
        """Draw transitions of up to `n_step` steps, over the rows that begin one.

        Returns `[batch, ...]` arrays: each of `obs_keys` and its `next_<key>`, `actions`, and
        `_ids`; and as float32 `[batch, 1]`, `rewards` (the discounted sum) and `_discounts`
        (`gamma ** steps taken`, 0 after termination).
        """
        checks.check_positive(batch_size=batch_size)
        storage, keys = self._storage, (*self.obs_keys, "actions")
        tests = self._transition_tests("sample_transitions", n_step, gamma)
        checks.require(storage.types, ["actions"], "sample_transitions")
        ids, extras = self._draw(batch_size, "transition", 2, tests=tests, steps_only=True)
        ends, targets = neighbours.n_step_targets(self._index, storage, ids, n_step, gamma)
        batch = self._read(ids, keys) | self._read_next(ends, self.obs_keys)
        return storage.deliver(batch | targets | {"_ids": ids} | extras)

    @in_turn
    def sample_sequences(self, batch_size: int, length: int, online: bool = False) -> Sample:
        """Draw windows of consecutive rows, over their starts; `online`: new ones first.

        Returns every column as `[length, batch, ...]`, with bool `_mask` and int64 `_ids`, both
        `[length, batch]`. On an `EpisodeBuffer` a short episode is padded with zero rows, whose
        mask is False and id -1.
        """
        checks.check_positive(batch_size=batch_size, length=length)
        self._require_row_format("sample_sequences", "is_first")
        index, wanted = self._index, f"sequence of {length} rows"
        pad, queued = index.by_episode, length * online
        starts, extras = self._draw(batch_size, wanted, length, pad=pad, online=queued)
        steps = np.arange(length)[:, None]
        batch = self._read_masked(starts + steps * index.stride, steps < index.remaining(starts))
        return self._storage.deliver(batch | extras)

    @in_turn
    def sample_history(self, batch_size: int, length: int) -> Sample:
        """Draw rows, each with the `length - 1` before it in its episode.

        Returns what `sample_sequences` does, with the drawn row last and any padding first.
        """
        checks.check_positive(batch_size=batch_size, length=length)
        self._require_row_format("sample_history", "is_first")
        whole = self._has_history(length + (self._frame_stack or 1) - 1)
        ids, extras = self._draw(batch_size, "row with its history", tests=[whole])
        back = np.arange(length)[::-1, None]
        mask = back <= neighbours.steps_behind(self._index, self._storage, ids, length - 1)
        batch = self._read_masked(ids - back * self._index.stride, mask)
        return self._storage.deliver(batch | extras)

    @in_turn
    def sample_pairs(
        self, batch_size: int, length: int, discount: float = 1.0, cutoff: str = "hard"
    ) -> Sample:
        """Draw rows, each with the row `k` steps later in its episode.

        `k` is from 0 to `length - 1`, with a chance in proportion to `discount ** k`. With a "hard"
        `cutoff` only rows with `length - 1` steps left are drawn. With a "soft" one any row is, and
        `k` stops at the episode's end. Returns `[batch, ...]` arrays: every column, its
        `future_<key>`, `_offsets` (`k`) and `_ids`.
        """
        checks.check_positive(batch_size=batch_size, length=length)
        checks.check_fraction(discount=discount)
        checks.check_choice(("hard", "soft"), cutoff=cutoff)
        self._require_row_format("sample_pairs")
        index, storage = self._index, self._storage
        self._check_free("future_", storage.types)

        def room(ids: Array) -> Array:
            return neighbours.steps_ahead(index, storage, ids, length - 1)

        span = length if cutoff == "hard" else 1
        tests = [lambda ids: room(ids) == length - 1] if span > 1 else []
        ids, extras = self._draw(batch_size, f"episode of {span} row(s)", span, tests=tests)
        offsets = draws.by_weight(self._rng, float(discount) ** np.arange(length), batch_size)
        offsets = offsets if span > 1 else np.minimum(offsets, room(ids))
        future = self._read_next(ids + offsets * index.stride, storage.types, "future_")
        batch = self._read(ids) | future | {"_offsets": offsets, "_ids": ids}
        return storage.deliver(batch | extras)

    @in_turn
    def sample_recent(self, length: int) -> Sample:
        """Each environment's newest rows in order, as `[length, n_envs, ...]`, with `_ids`.

        Meta fields come for each row, since the rows may span several episodes.
        """
        checks.check_positive(length=length)
        self._require_row_format("sample_recent")
        reach = 4 * self.n_envs
        while len(ids := self._newest_rows(length, reach)) < length * self.n_envs:
            if reach >= self._index.n_stored:
                raise NotEnoughData(f"Not every environment has {length} rows yet. Add more steps.")
            reach *= 8
        ids = ids.reshape(self.n_envs, length).T.copy()
        meta = unflatten(self._read_meta(ids.ravel()), ids.shape)
        return self._storage.deliver(self._read(ids) | {"_ids": ids} | meta)

    @in_turn
    def sample_episodes(self, batch_size: int) -> Sample:
        """Draw whole finished episodes, padded with zero rows to the longest of them.

        Returns every column as `[batch, longest, ...]`, `_mask` and `_ids` as `[batch, longest]`,
        and `_lengths`. An episode's priority is its first row's.
        """
        checks.check_positive(batch_size=batch_size)
        firsts, lengths = self._episodes("sample_episodes")
        wanted, tests = "whole finished episode", [lambda ids: lengths(ids) > 0]
        ids, extras = self._draw(batch_size, wanted, tests=tests, pool=firsts)
        return self._storage.deliver(self._read_episodes(ids, lengths(ids), None) | extras)

    @in_turn
    def get_all_data(
        self,
        fields: Sequence[str] | None = None,
        meta_fields: Sequence[str] | None = None,
        device: "Device | None" = None,
    ) -> Sample:
        """Every whole finished episode, oldest first, in the form of `sample_episodes`.

        `fields` and `meta_fields` choose keys, by default all. A `device` gives tensors on it.
        """
        keys = checks.as_keys(fields, self._storage.types, "fields")
        meta_keys = checks.as_keys(meta_fields, self._meta_fields, "meta_fields")
        ids, lengths = self._all_episodes()
        if not len(ids):
            raise NotEnoughData("The buffer holds no whole finished episode yet. Add more steps.")
        batch = self._read_episodes(ids, lengths, keys) | self._read_meta(ids, meta_keys)
        return self._storage.deliver(batch) if device is None else get_tensors(batch, None, device)

    @abstractmethod
    def _episodes(self, purpose: str) -> tuple[Pool, Callable[[Array], Array]]:
        """Rows that may begin a whole finished episode, and its length by id, or else 0."""

    def _draw(
        self,
        count: int,
        wanted: str,
        span: int = 1,
        *,
        pad: bool = False,
        tests: Sequence[Test] = (),
        online: int = 0,
        steps_only: bool = False,
        pool: Pool | None = None,
    ) -> tuple[Array, Batch]:
        """Ids that begin `span` rows and pass `tests`, with their `_weights` and meta fields.

        `online` is the length of the windows that the queue serves first. `steps_only` says that
        `tests` refuse the last rows of episodes. Without a `sampler`, the draw is uniform over
        `pool`, by default all starts.
        """
        index, rng = self._index, self._rng
        priorities, epoch = (None, None) if self._validating else (self._priorities, self._epoch)
        if online and (epoch or self._validating):
            self._refuse_conflicts("online", "validating" * self._validating)
        tests = [partial(index.begins, span=span, pad=pad), *tests, *self._tests()]
        if epoch:
            ids = epoch.draw(rng, index, tests, count, wanted)
        else:
            pool = priorities.pool(index, steps_only) if priorities else pool or self._starts(span)
            ids = draws.draw(rng, pool, tests[1:] if pool.exact else tests, count, wanted)
            ids = pool.then(ids) if pool.then else ids
        served = self._queue.serve(index, ids, online, span, pad, tests) if online else 0
        extras = self._read_meta(ids)
        if priorities:
            extras["_weights"] = priorities.weights(index.slots(ids), served)
        return ids, extras

    def _starts(self, span: int) -> Pool:
        return self._index.starts(span)

    def _tests(self) -> list[Test]:
        """What the options ask of every row that is drawn."""
        tests: list[Test] = [self._in_split] if self._validation else []
        if depth := self._frame_stack:
            tests.append(self._has_history(depth))
        return tests

    def _in_split(self, ids: Array) -> Array:
        held_out = draws.held_out(self._index.names(ids), self._validation)
        return held_out if self._validating else ~held_out

    def _has_history(self, length: int) -> Test:
        return partial(neighbours.has_history, self._index, self._storage, limit=length - 1)

    def _newest_rows(self, length: int, n_runs: int) -> Array:
        """Up to `length` ids of each stream, from among the newest `n_runs` runs."""
        runs, stride = self._index.runs(n_runs), self._index.stride
        if self._validation:
            runs = runs.select(self._in_split(runs.first))
        stops = runs.length.cumsum()
        later = stops[runs.stream.searchsorted(runs.stream, "right") - 1] - stops
        taken = np.clip(length - later, 0, runs.length)
        firsts = runs.first + (runs.length - taken) * stride
        return runs._replace(first=firsts, length=taken).ids(stride)

    def _all_episodes(self) -> tuple[Array, Array]:
        firsts, lengths = self._episodes("Reading by episode")
        tests = [lambda ids: lengths(ids) > 0, *self._tests()]
        ids = draws.sift(firsts.pick(np.arange(firsts.size)), tests)
        ids = ids if self._index.by_episode else np.sort(ids)
        return ids, lengths(ids)

    def _read_episodes(self, firsts: Array, lengths: Array, keys: list[str] | None) -> Sample:
        steps = np.arange(lengths.max())
        ids, mask = firsts[:, None] + steps * self._index.stride, steps < lengths[:, None]
        return self._read_masked(ids, mask, keys) | {"_lengths": lengths}

    def _transition_tests(self, method: str, n_step: int, gamma: float) -> list[Test]:
        """Check that there can be transitions. The tests are for rows that have a next one."""
        checks.check_positive(n_step=n_step)
        checks.check_fraction(gamma=gamma)
        self._require_row_format(method, "is_first", *END_FLAGS, "rewards")
        index, storage = self._index, self._storage
        checks.require(storage.types, self.obs_keys, f"{method} with obs_keys={self.obs_keys}")
        self._check_free("next_", self.obs_keys)

        def leads_on(ids: Array) -> Array:
            return neighbours.leads_on(storage, index.slots(ids), index.slots(ids + index.stride))

        return [leads_on]

    def _check_free(self, prefix: str, keys: Collection[str]) -> None:
        for key in keys:
            if prefix + key in self._storage.types or prefix + key in self._meta.types:
                raise ValueError(
                    f"A later row's {key!r} would hide the stored column '{prefix}{key}'. "
                    "Rename that column, or use a sampler that reads no later rows."
                )

    def _require_row_format(self, method: str, *keys: str) -> None:
        self._require_neighbours(method)
        if not self._storage.types:
            self._storage.check_open()
            raise NotEnoughData("The buffer is empty. Add steps before sampling.")
        checks.require_scalars(self._storage.types, keys, f"The row format of {method}")
