"""Batches of rows that lie near each other: sequences, histories, pairs and the newest rows.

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
"""

import numpy as np

from sheeprl_buffers import checks
from sheeprl_buffers.aliases import Array, Sample
from sheeprl_buffers.batches.drawing import draw, history_filter, in_split
from sheeprl_buffers.batches.reading import (
    check_prefix,
    read,
    read_later,
    read_masked,
    require_row_format,
    unflatten,
)
from sheeprl_buffers.core import Core
from sheeprl_buffers.errors import NotEnoughData
from sheeprl_buffers.index import neighbours
from sheeprl_buffers.sampling import Request, rejection


def sample_sequences(core: Core, batch_size: int, length: int, online: bool) -> Sample:
    checks.check_positive(batch_size=batch_size, length=length)
    require_row_format(core, "sample_sequences", "is_first")
    index, wanted = core.index, f"sequence of {length} rows"
    request = Request(batch_size, wanted, length, pad=index.by_episode, online=length * online)
    starts, extras = draw(core, request)
    steps = np.arange(length)[:, None]
    batch = read_masked(core, starts + steps * index.stride, steps < index.remaining(starts))
    return core.storage.to_output(batch | extras)


def sample_history(core: Core, batch_size: int, length: int) -> Sample:
    checks.check_positive(batch_size=batch_size, length=length)
    require_row_format(core, "sample_history", "is_first")
    whole = history_filter(core, length + (core.options.frame_stack or 1) - 1)
    ids, extras = draw(core, Request(batch_size, "row with its history", filters=[whole]))
    back = np.arange(length)[::-1, None]
    mask = back <= neighbours.steps_behind(core.index, core.storage, ids, length - 1)
    return core.storage.to_output(read_masked(core, ids - back * core.index.stride, mask) | extras)


def sample_pairs(core: Core, batch_size: int, length: int, discount: float, cutoff: str) -> Sample:
    checks.check_positive(batch_size=batch_size, length=length)
    checks.check_fraction(discount=discount)
    checks.check_choice(("hard", "soft"), cutoff=cutoff)
    require_row_format(core, "sample_pairs")
    index, storage = core.index, core.storage
    check_prefix(core, "future_", storage.types)

    def steps_left(ids: Array) -> Array:
        return neighbours.steps_ahead(index, storage, ids, length - 1)

    span = length if cutoff == "hard" else 1
    filters = [lambda ids: steps_left(ids) == length - 1] if span > 1 else []
    ids, extras = draw(core, Request(batch_size, f"episode of {span} row(s)", span, filters))
    offsets = rejection.by_weight(core.rng, float(discount) ** np.arange(length), batch_size)
    offsets = offsets if span > 1 else np.minimum(offsets, steps_left(ids))
    future = read_later(core, ids + offsets * index.stride, storage.types, "future_")
    return storage.to_output(read(core, ids) | future | {"_offsets": offsets, "_ids": ids} | extras)


def sample_recent(core: Core, length: int) -> Sample:
    checks.check_positive(length=length)
    require_row_format(core, "sample_recent")
    n_runs = 4 * core.n_envs
    while len(ids := _newest_rows(core, length, n_runs)) < length * core.n_envs:
        if n_runs >= core.index.n_stored:
            raise NotEnoughData(f"Not every environment has {length} rows yet. Add more steps.")
        n_runs *= 8
    ids = ids.reshape(core.n_envs, length).T.copy()
    meta = unflatten(core.read_meta(ids.ravel()), ids.shape)
    return core.storage.to_output(read(core, ids) | {"_ids": ids} | meta)


def _newest_rows(core: Core, length: int, n_runs: int) -> Array:
    """Up to `length` ids of each stream, from among the newest `n_runs` runs."""
    runs, stride = core.index.runs(n_runs), core.index.stride
    if core.options.validation:
        runs = runs.select(in_split(core, runs.first))
    stops = runs.length.cumsum()
    later = stops[runs.stream.searchsorted(runs.stream, "right") - 1] - stops
    taken = np.clip(length - later, 0, runs.length)
    firsts = runs.first + (runs.length - taken) * stride
    return runs._replace(first=firsts, length=taken).ids(stride)
