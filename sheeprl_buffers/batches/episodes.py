"""Batches of whole episodes.

>>> from sheeprl_buffers import ReplayBuffer
>>> buffer = ReplayBuffer(8, obs_keys=["x"], seed=0)
>>> buffer.store_episode([{"x": [1, 2, 3]}, {"x": [4]}])
>>> buffer.get_all_data()["x"].tolist(), buffer.sample_episodes(5)["_lengths"].shape
([[1, 2, 3], [4, 0, 0]], (5,))
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from sheeprl_buffers import checks
from sheeprl_buffers.aliases import Array, Batch, Sample
from sheeprl_buffers.batches.drawing import draw, option_filters
from sheeprl_buffers.batches.reading import read_masked, require_row_format
from sheeprl_buffers.core import Core
from sheeprl_buffers.errors import NotEnoughData
from sheeprl_buffers.index import Candidates, EpisodeIndex, neighbours
from sheeprl_buffers.sampling import Request, rejection


def sample_episodes(core: Core, batch_size: int) -> Sample:
    checks.check_positive(batch_size=batch_size)
    firsts, lengths = _first_rows(core, "sample_episodes")
    wanted, filters = "whole finished episode", [lambda ids: lengths(ids) > 0]
    ids, extras = draw(core, Request(batch_size, wanted, filters=filters, candidates=firsts))
    return core.storage.to_output(read_episodes(core, ids, lengths(ids), None) | extras)


def read_all_episodes(
    core: Core, fields: Sequence[str] | None, meta_fields: Sequence[str] | None
) -> Sample:
    keys = checks.as_keys(fields, core.storage.types, "fields")
    meta_keys = checks.as_keys(meta_fields, core.meta.types, "meta_fields")
    ids, lengths = list_episodes(core)
    if not len(ids):
        raise NotEnoughData("The buffer holds no whole finished episode yet. Add more steps.")
    return read_episodes(core, ids, lengths, keys) | core.read_meta(ids, meta_keys)


def list_episodes(core: Core) -> tuple[Array, Array]:
    """The first id and the length of each whole finished episode, oldest first."""
    firsts, lengths = _first_rows(core, "Reading by episode")
    filters = [lambda ids: lengths(ids) > 0, *option_filters(core)]
    ids = rejection.passing(firsts.pick(np.arange(firsts.size)), filters)
    ids = ids if core.index.by_episode else np.sort(ids)
    return ids, lengths(ids)


def read_episodes(core: Core, firsts: Array, lengths: Array, keys: list[str] | None) -> Sample:
    steps = np.arange(lengths.max())
    ids, mask = firsts[:, None] + steps * core.index.stride, steps < lengths[:, None]
    return read_masked(core, ids, mask, keys) | {"_lengths": lengths}


def iter_episodes(core: Core, keys: Sequence[str] | None) -> Iterator[Batch]:
    index, storage = core.index, core.storage
    storage.check_open()
    ids, runs = index.live_ids(), index.runs()
    ends = core.ends_episode(ids)
    if "is_first" in storage.types:
        ends[:-1] |= storage.read(index.slots(ids[1:]), ["is_first"])["is_first"].ravel() != 0
    pieces = [
        (runs.age[run] + span.stop - span.start - stop, ids[span][start:stop])
        for run, span in runs.oldest_first()
        for start, stop in pairwise([0, *ends[span][:-1].nonzero()[0] + 1, runs.length[run]])
    ]
    for _, piece in sorted(pieces, key=lambda aged: -aged[0]):
        yield storage.read(index.slots(piece), storage.types if keys is None else keys)


def _first_rows(core: Core, purpose: str) -> tuple[Candidates, Callable[[Array], Array]]:
    """Rows that may begin a whole finished episode, and its length by id, or else 0."""
    index = core.index
    if not isinstance(index, EpisodeIndex):
        require_row_format(core, purpose, "is_first")
        return index.starts(1), partial(neighbours.episode_lengths, index, core.storage)

    def lengths(ids: Array) -> Array:
        return index.remaining(ids) * ((ids % index.size == 0) & index.is_finished(ids))

    return index.episodes()._replace(exact=True), lengths
