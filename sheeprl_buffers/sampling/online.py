"""The queue behind `online=True`, which works beside any sampler that draws with replacement."""

from collections.abc import Sequence

import numpy as np

from sheeprl_buffers.aliases import Array
from sheeprl_buffers.index import Index, joined_ranges
from sheeprl_buffers.sampling.rejection import Filter, passing


class OnlineQueue:
    """Serves each stream's new rows once, as windows laid end to end, oldest first.

    It is only a cursor per stream, so adding costs nothing and the window length may vary. The tail
    of a closed run is served as the run's last full window.
    """

    def __init__(self, n_envs: int) -> None:
        self.cursors: Array = np.zeros(n_envs, np.int64)  # the lowest id not yet served

    def skip_all(self, index: Index) -> None:
        runs = index.runs()
        np.maximum.at(self.cursors, runs.stream, runs.last(index.stride) + index.stride)

    def serve(
        self,
        index: Index,
        starts: Array,
        length: int,
        span: int,
        pad: bool,
        filters: Sequence[Filter],
    ) -> int:
        """Replace the first of `starts` by new windows of `length` rows, which need `span` rows.

        Returns how many it replaced.
        """
        served = spare = 0
        while wanted := len(starts) - served:
            new, streams, cursors = self._oldest(index, wanted + spare, length, span, pad)
            if not len(new):
                break
            legal = passing(new, filters)[:wanted]
            # Windows that are refused lose their turn, but not those behind the last one served.
            used = np.isin(new, legal).cumsum().searchsorted(wanted) + 1 if spare else wanted
            np.maximum.at(self.cursors, streams[:used], cursors[:used])
            starts[served : served + len(legal)] = legal
            served += len(legal)
            spare = index.n_envs - 1  # every stream's oldest window may lack its earlier frames
        return served

    def _oldest(
        self, index: Index, count: int, length: int, span: int, pad: bool
    ) -> tuple[Array, Array, Array]:
        """Up to `count` new windows: their starts, their streams, and the cursors past them."""
        runs = index.runs_from(self.cursors, count)
        done = np.maximum(self.cursors[runs.stream] - runs.first, 0) // index.stride
        left = runs.length - done
        whole = np.maximum(left - span + length, 0) // length
        with_tail = np.maximum(-((span - length - left) // length), 1) * (left > 0)
        closed_only = index.by_episode and not pad  # as `EpisodeBuffer.sample` asks
        n_windows = np.where(runs.closed, with_tail, 0 if closed_only else whole)

        listed = np.minimum(n_windows, count)
        if len(waiting := listed.nonzero()[0]) > count:  # the oldest windows are in `count` runs
            next_ids = (runs.first + done * index.stride)[waiting]
            listed[waiting[next_ids.argpartition(count)[count:]]] = 0
        run, nth = np.repeat(np.arange(len(listed)), listed), joined_ranges(listed)
        runs, offsets = runs.select(run), done[run] + nth * length
        ends = np.where(runs.closed & (nth == n_windows[run] - 1), runs.length, offsets + length)
        oldest = (runs.first + offsets * index.stride).argsort()[:count]
        offsets = np.minimum(offsets, np.maximum(runs.length - span, 0))
        starts, cursors = runs.first + offsets * index.stride, runs.first + ends * index.stride
        return starts[oldest], runs.stream[oldest], cursors[oldest]
