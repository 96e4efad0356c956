"""Saving a buffer to a snapshot, and restoring it from some."""

import copy
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from sheeprl_buffers.aliases import PathLike, Progress, RowTypes
from sheeprl_buffers.core import Core
from sheeprl_buffers.sampling.registry import settings_to_dict
from sheeprl_buffers.snapshot.pending import PendingSave
from sheeprl_buffers.snapshot.reading import SaveRecord, Snapshot
from sheeprl_buffers.snapshot.relayout import Relayout, Share
from sheeprl_buffers.snapshot.writing import FrozenState, SnapshotWriter
from sheeprl_buffers.storage import row_bytes


def open_snapshots(path: PathLike | Iterable[PathLike], share: Share) -> list[Snapshot]:
    """Check the arguments of `Buffer.restore`, and open its snapshots."""
    paths = [Path(path)] if isinstance(path, str | os.PathLike) else list(map(Path, path))
    if not paths or len({each.resolve() for each in paths}) < len(paths):
        raise ValueError(f"restore needs one snapshot or several different ones, got {path}.")
    match share:
        case (int() | np.integer() as part, int() | np.integer() as count) if 0 <= part < count:
            return [Snapshot(each) for each in paths]
    raise ValueError(f"share must be (index, count) with 0 <= index < count, got {share!r}.")


class Saver:
    """Saves and restores a core. It keeps the record of saved blocks, which makes saves cheap.

    `kind` is what the manifest says of the buffer's class.
    """

    def __init__(self, core: Core) -> None:
        self.core, self._record = core, SaveRecord()

    def save(
        self,
        kind: dict[str, Any],
        path: PathLike,
        link_from: PathLike | None,
        progress: Progress | None,
    ) -> None:
        writer, progress = (
            self._freeze(kind, path, link_from),
            progress or (lambda done, total: None),
        )
        writer.link(progress)
        writer.write(lambda key, slots: self.core.storage.read(slots, [key])[key], progress)

    def begin_save(
        self, kind: dict[str, Any], path: PathLike, link_from: PathLike | None, max_bytes: int
    ) -> PendingSave:
        if not isinstance(max_bytes, int | np.integer) or max_bytes < 0:
            raise ValueError(f"max_bytes must be a whole number from 0 up, got {max_bytes!r}.")
        return PendingSave(self._freeze(kind, path, link_from), self.core.storage, int(max_bytes))

    def restore(self, snapshots: list[Snapshot], share: Share, progress: Progress | None) -> None:
        with self.core.lock():
            self._restore(snapshots, share, progress)

    def _freeze(
        self, kind: dict[str, Any], path: PathLike, link_from: PathLike | None
    ) -> SnapshotWriter:
        core = self.core
        storage, record = core.storage, self._record
        storage.check_open()
        storage.finish_save()
        previous = record.path if link_from is None else Path(link_from).absolute()
        # The record keeps the changes until a save succeeds, so one that fails forgets none.
        for key, column in record.columns.items():
            column.changed |= storage.changed(key, column.bound)
        storage.mark_saved()
        return SnapshotWriter(self._copy_state(kind), record, Path(path).absolute(), previous)

    def _copy_state(self, kind: dict[str, Any]) -> FrozenState:
        core, index, options = self.core, self.core.index, self.core.options
        buffer = kind | {"obs_keys": core.obs_keys}
        buffer |= {"frame_stack": options.frame_stack, "validation": options.validation}
        if options.sampler:
            buffer["sampler"] = settings_to_dict(options.sampler)
        settings = {
            "buffer": buffer,
            "layout": index.layout,
            "generator": core.rng.bit_generator.state,
        }
        state = core.sampler.state(index)
        arrays = {key: value for key, value in state.items() if isinstance(value, np.ndarray)}
        if numbers := {key: value for key, value in state.items() if key not in arrays}:
            settings["priorities" if core.priorities else "sampler"] = numbers
        if core.meta.types:
            arrays |= core.meta.to_arrays(np.sort(index.episode_numbers(index.runs().first)))
        tables = copy.deepcopy({**index.state(), "online": core.queue.cursors})
        return FrozenState(settings, dict(core.storage.types), index.occupied(), tables, arrays)

    def _restore(self, snapshots: list[Snapshot], share: Share, progress: Progress | None) -> None:
        core = self.core
        types, whole = self._check_snapshots(snapshots), len(snapshots) == share[1] == 1
        saved: Snapshot | Relayout = snapshots[0]
        if not whole or saved.index.layout != core.index.layout:
            saved = Relayout(snapshots, share, copy.deepcopy(core.index))
        core.clear()
        storage, self._record = core.storage, SaveRecord()
        try:
            storage.reset(saved.index.grid[0])
            storage.create(types)
            done, total = 0, saved.n_rows * sum(map(row_bytes, types.values()))
            for key in types:
                end = done + saved.n_rows * row_bytes(types[key])
                for slots, rows in saved.rows(key):
                    storage.fill(slots, {key: rows})
                    done = min(done + rows.nbytes, end)  # the rows of patches come a second time
                    if progress:
                        progress(done, total)
        except BaseException:
            storage.reset(core.index.grid[0])
            storage.create(core.options.fields)
            raise
        core.index, core.queue, self._record = saved.index, saved.queue, saved.record
        core.meta.merge(saved.meta)
        core.sampler.load_state(saved.index, saved.sampler_state)
        if whole:  # otherwise the buffers that share the rows would all have one generator
            core.rng = snapshots[0].rng

    def _check_snapshots(self, snapshots: list[Snapshot]) -> RowTypes:
        """Returns the columns, which they must agree on."""
        core = self.core
        core.storage.check_open()
        types = next((saved.types for saved in snapshots if saved.types), core.options.fields)
        if types:
            core.check_columns(types)
        for saved in snapshots:
            if saved.types and saved.types != types:
                raise ValueError(f"{saved.path} has the columns {saved.types}, the others {types}.")
            if saved.meta.types != core.meta.types and (saved.meta.types or saved.index.n_stored):
                raise ValueError(
                    f"{saved.path} has the meta_fields {saved.meta.types}. Restore it into an "
                    "EpisodeBuffer that declares the same, or `load` it."
                )
            if core.index.n_stored:
                saved.verify()  # an empty buffer, with nothing to lose, is spared a second reading
        return types
