"""Asking the core's sampler for ids, under the filters that the buffer's options call for."""

from functools import partial

from sheeprl_buffers.aliases import Array, Batch
from sheeprl_buffers.core import Core
from sheeprl_buffers.index import EpisodeIndex, neighbours
from sheeprl_buffers.sampling import Filter, Request, Sampler
from sheeprl_buffers.sampling.rejection import starts_favouring_ends
from sheeprl_buffers.storage import private_zeros

_GOLDEN = (5**0.5 - 1) / 2


def draw(core: Core, request: Request) -> tuple[Array, Batch]:
    """`[count]` ids, with their meta fields and the sampler's extras, such as `_weights`."""
    index, options, online = core.index, core.options, request.online
    sampler = Sampler(None, core.storage, private_zeros) if core.validating else core.sampler
    if online and (core.validating or not options.allows_online):
        options.refuse_conflicts("online", "validating" * core.validating)
    if core.prioritize_ends and not request.candidates:
        assert isinstance(index, EpisodeIndex)
        request.candidates = starts_favouring_ends(index, request.span)
    begins = partial(index.begins, span=request.span, pad=request.pad)
    filters: list[Filter] = [begins, *request.filters, *option_filters(core)]
    ids = sampler.draw(index, core.rng, request, filters)
    served = (
        core.queue.serve(index, ids, online, request.span, request.pad, filters) if online else 0
    )
    return ids, core.read_meta(ids) | sampler.extras(index, ids, served)


def option_filters(core: Core) -> list[Filter]:
    """What the options ask of every row that is drawn."""
    filters: list[Filter] = [partial(in_split, core)] if core.options.validation else []
    if depth := core.options.frame_stack:
        filters.append(history_filter(core, depth))
    return filters


def in_split(core: Core, ids: Array) -> Array:
    """Whether these rows are for training, or while validating, for validation."""
    # Multiples of the golden ratio spread evenly, so any stretch of episodes has its share.
    held_out = (core.index.episode_numbers(ids) + 1) * _GOLDEN % 1 < core.options.validation
    return held_out if core.validating else ~held_out


def history_filter(core: Core, length: int) -> Filter:
    """Accepts the rows that have lost none of the `length - 1` before them in their episode."""
    return partial(neighbours.has_history, core.index, core.storage, limit=length - 1)
