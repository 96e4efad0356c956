"""`buffer.load_from`: episodes from a snapshot, an export or a Minari dataset."""

import logging
import tempfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

import sheeprl_buffers
from framework import minari_data
from framework.agent import Agent
from framework.checkpoint_folder import Checkpoint, find_checkpoint
from framework.config.schema import Config
from framework.envs.actions import Actions
from framework.envs.observations import ROW_KEYS, Arrays
from framework.errors import CheckpointError, ConfigError, require
from framework.spaces import Spaces, rebuild_space
from sheeprl_buffers import Buffer, ReplayBuffer, SnapshotError

log = logging.getLogger(__name__)

ACTION_SCALE = "action_scale"  # an HDF5 export's attribute


def fill(buffer: Buffer, config: Config, agent: Agent, blank: Arrays, scratch: Path) -> int:
    """Store this rank's share of the episodes. Returns how many rows all ranks hold.

    `blank` is a row as the run stores it. What the agent adds to one, such as latents, starts as 0.
    """
    source, ranks = str(config.buffer.load_from), agent.ranks
    filled = np.zeros(buffer.n_envs, int)
    episodes = _read(source, config, agent.spaces, scratch)
    try:
        for i, episode in enumerate(fitted(episodes, agent.spaces, source)):
            if i % ranks.count == ranks.index:
                length, env = len(episode["actions"]), int(filled.argmin())
                zeros = {key: np.zeros_like(row).repeat(length, 0) for key, row in blank.items()}
                buffer.store_episode([zeros | episode], env)
                filled[env] += length
    except (OSError, SnapshotError, ValueError) as error:
        raise ConfigError(f"'buffer.load_from': {error}") from None
    finally:
        episodes.close()  # it has files in `scratch`
    if any(ranks.highest(not buffer.n_stored)):
        raise ConfigError(f"'buffer.load_from': {source} has no episode that fits, for some rank.")
    read, kept = ranks.add_up(int(filled.sum())), ranks.add_up(buffer.n_stored)
    log.info("The buffer has %s rows from %s.", f"{kept:,}", source)
    if kept < read:
        log.warning("%s rows did not fit. To keep them, raise buffer.size.", f"{read - kept:,}")
    return kept


def fitted(episodes: Iterable[Arrays], spaces: Spaces, source: str) -> Iterator[Arrays]:
    """The episodes that hold a step, checked, and with only the columns of the row format."""
    shapes = spaces.preprocess.shapes | dict.fromkeys(ROW_KEYS, (1,))
    shapes["actions"] = (spaces.actions.size,)
    for episode in episodes:
        for key, shape in shapes.items():
            if key not in episode:
                raise ConfigError(f"{source} has no column '{key}', only {sorted(episode)}.")
            if episode[key].shape[1:] != shape:
                raise ConfigError(
                    f"'{key}' has the shape {list(episode[key].shape[1:])} in {source}, and the "
                    f"environment's has {list(shape)}."
                )
            if not np.isfinite(episode[key]).all():
                raise ConfigError(f"'{key}' has NaN or infinity in {source}.")
        rows = {key: episode[key] for key in shapes}
        values, choices = np.split(rows["actions"], [spaces.actions.n_continuous], 1)
        if ((choices < 0) | (choices >= spaces.actions.categories) | (choices % 1 != 0)).any():
            raise ConfigError(f"'actions' in {source} are not choices of {spaces.action_space}.")
        if spaces.actions.bounded:  # PPO stores them as they were before the environment's clipping
            rows["actions"] = np.concatenate([values.clip(-1, 1), choices], 1)
        if len(choices) > 1:
            yield rows


def is_snapshot(path: Path) -> bool:
    return (path / "manifest.json").exists()


def snapshots_of(path: Path) -> list[Path]:
    """`path` itself, or those of a checkpoint, or of a run's newest one."""
    snapshots = [path] if is_snapshot(path) else find_checkpoint(path).buffers
    if not snapshots:
        raise CheckpointError(f"The checkpoint in {path} holds no buffer.")
    return snapshots


def action_scale(snapshot: Path) -> Any:
    """What its actions stand for, if it is part of a run's checkpoint; or else None."""
    with suppress(CheckpointError):  # its rows may be all that is left whole
        checkpoint = Checkpoint(snapshot.absolute().parent, with_buffers=False)
        if "config" in checkpoint.info:
            return Actions(rebuild_space(checkpoint.state()["spaces"]["actions"])).scale()
    return None


@contextmanager
def open_snapshots(paths: list[Path], scratch: Path | None = None) -> Iterator[Buffer]:
    """All their rows as one buffer, which is mapped, as they may not fit in memory."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        if len(paths) == 1:
            buffer = sheeprl_buffers.load(paths[0], folder)
        else:
            n_rows = sum(sheeprl_buffers.describe(path)["rows"] for path in paths)
            buffer = ReplayBuffer(max(n_rows, 1), memmap=True, memmap_dir=folder)
            buffer.restore(paths)
        with buffer:
            yield buffer


def _read(source: str, config: Config, spaces: Spaces, scratch: Path) -> Generator[Arrays]:
    path = Path(source).expanduser()
    if source.startswith(minari_data.PREFIX) or minari_data.is_dataset(path):
        yield from minari_data.read(source, config.env, spaces)
    elif path.is_dir():
        snapshots = snapshots_of(path)
        _check_scale(action_scale(snapshots[0]), spaces, source)
        with open_snapshots(snapshots, scratch) as buffer:
            yield from buffer.iter_episodes()
    elif not path.exists():
        raise ConfigError(f"There is no '{source}'. For a Minari dataset's id, write minari:ID.")
    elif path.suffix == ".npz":
        raise ConfigError("An .npz file is for other programs. Export to .h5, or name the run.")
    else:
        with require("h5py", "hdf5", "HDF5").File(path, "r") as file:
            _check_scale(file.attrs.get(ACTION_SCALE), spaces, source)
            n_rows = max(map(len, file.get("rows", {}).values()), default=1)
        with (
            tempfile.TemporaryDirectory(dir=scratch) as folder,
            ReplayBuffer(max(n_rows, 1), memmap=True, memmap_dir=folder) as buffer,
        ):
            buffer.import_hdf5(path)
            yield from buffer.iter_episodes()


def _check_scale(scale: Any, spaces: Spaces, source: str) -> None:
    if scale is not None and not spaces.actions.has_scale(scale):
        raise ConfigError(
            f"'actions' in {source} are from another space than the environment's, "
            f"{spaces.action_space}. They have the centre {scale[0]} and the radius {scale[1]}."
        )
