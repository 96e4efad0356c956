"""The batches of `sample`, which have SheepRL's shapes and need no row format."""

from collections.abc import Sequence

import numpy as np

from sheeprl_buffers import checks
from sheeprl_buffers.aliases import Array, Sample
from sheeprl_buffers.batches.drawing import draw
from sheeprl_buffers.batches.reading import check_prefix, read, read_later, unflatten
from sheeprl_buffers.core import Core
from sheeprl_buffers.errors import MissingColumn
from sheeprl_buffers.index import EpisodeIndex
from sheeprl_buffers.sampling import Request, rejection


def sample_slots(core: Core, n_slots: int, shape: tuple[int, int]) -> Sample | None:
    """The short way, where every slot below `n_slots` may be drawn. None if it fails."""
    storage = core.storage
    if core.options.sampler is None:
        slots = rejection.random_below(core.rng, n_slots, shape)
        return storage.to_output(storage.gather(slots, storage.types))
    drawn = core.priorities.draw_below(core.rng, n_slots, shape) if core.priorities else None
    return drawn and storage.to_output(storage.gather(drawn[0], storage.types) | drawn[1])


def sample(
    core: Core,
    shape: tuple[int, int],
    length: int | None,
    later: Sequence[str] | None,
    online: bool,
) -> Sample:
    """`[n_samples, length, batch, ...]` windows, or single rows if `length` is None.

    The keys in `later` also come from the following rows.
    """
    rows = 1 if length is None else length
    checks.check_positive(n_samples=shape[0], batch_size=shape[1], sequence_length=rows)
    index, storage, span = core.index, core.storage, rows + (later is not None)
    if span > 1 or online:
        core.require_neighbours("sample with sequence_length, sample_next_obs or online")
    storage.check_open()
    next_keys = [key for key in later or () if key in storage.types]
    if later is not None and storage.types and not next_keys:
        raise MissingColumn(
            f"sample_next_obs needs a column among obs_keys={core.obs_keys}, "
            f"and the columns are {list(storage.types)}."
        )
    check_prefix(core, "next_", next_keys)
    request = Request(
        shape[0] * shape[1], f"run of {span} row(s)", span, online=rows * bool(online)
    )
    if index.by_episode:
        _choose_episodes_first(core, request, rows)
    starts, extras = draw(core, request)
    ids = starts.reshape(shape)
    if length is not None:
        ids = ids[:, None] + np.arange(length)[:, None] * index.stride
    batch = read(core, ids)
    if next_keys:
        batch |= read_later(core, ids + index.stride, next_keys)
    if core.options.sampler:
        batch["_ids"] = ids
    return storage.to_output(batch | unflatten(extras, shape))


def _choose_episodes_first(core: Core, request: Request, length: int) -> None:
    """Make a uniform draw take a finished episode, and then a start in it."""
    index, span, count = core.index, request.span, request.count
    assert isinstance(index, EpisodeIndex)

    def start_inside(firsts: Array) -> Array:
        last = index.remaining(firsts) - span
        bound = last + 1 + length * core.prioritize_ends
        return firsts + np.minimum(rejection.random_below(core.rng, bound, count), last)

    request.wanted = f"finished episode of {span} or more rows"
    request.candidates = index.episodes()._replace(then=start_inside)
    if request.online or core.options.sampler:  # which look beyond the candidates
        request.filters = [index.is_finished]
