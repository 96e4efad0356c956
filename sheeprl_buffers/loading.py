"""Opening a snapshot without a buffer at hand."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sheeprl_buffers import checks
from sheeprl_buffers.aliases import PathLike, Progress
from sheeprl_buffers.buffer import Buffer
from sheeprl_buffers.env_independent import EnvIndependentReplayBuffer
from sheeprl_buffers.episode import EpisodeBuffer
from sheeprl_buffers.errors import SnapshotError
from sheeprl_buffers.index import EpisodeIndex
from sheeprl_buffers.options import as_fields
from sheeprl_buffers.replay import ReplayBuffer, SequentialReplayBuffer
from sheeprl_buffers.sampling.registry import settings_from_dict
from sheeprl_buffers.snapshot import Snapshot
from sheeprl_buffers.storage import END_FLAGS

_PLAIN_SETTINGS = {"obs_keys", "frame_stack", "validation"}


def load(
    path: PathLike, memmap_dir: PathLike | None = None, *, progress: Progress | None = None
) -> Buffer:
    """A new buffer of the saved class, mapped if a folder is given.

    Nothing is imported on a snapshot's word, so a subclass of yours comes back as its built-in
    base. To have your class, construct it and call `restore`.

    >>> import tempfile, numpy as np
    >>> buffer = ReplayBuffer(10)
    >>> buffer.add({"observations": np.ones((3, 1, 4))})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     buffer.save(folder)
    ...     verify(folder)
    ...     load(folder).n_stored
    3
    """
    saved = Snapshot(path)
    try:
        buffer = _constructor(saved)(memmap=memmap_dir is not None, memmap_dir=memmap_dir)
        try:
            buffer._snapshot_saver.restore([saved], (0, 1), progress)
        except BaseException:
            buffer.close()
            raise
    except MemoryError as error:
        message = f"{saved.path} does not fit in RAM ({error}). Give a memmap_dir."
        raise SnapshotError(message) from error
    return buffer


def verify(path: PathLike) -> None:
    """Check the manifest and every block. Raises `SnapshotError`, naming the first bad file."""
    saved = Snapshot(path)
    _constructor(saved)
    saved.verify()


def describe(path: PathLike) -> dict[str, Any]:
    """A snapshot's `class`, `n_envs`, `capacity`, `rows`, finished `episodes` and `columns`.

    Of the rows, only the flags that end episodes are read.
    """
    saved = Snapshot(path)
    _constructor(saved)
    index = saved.index
    return {
        "class": saved.options["class"],
        "n_envs": index.n_envs,
        "capacity": index.size * (1 if index.by_episode else index.n_envs),
        "rows": int(index.n_stored),
        "episodes": int(saved.flag(index.slots(index.live_ids()), END_FLAGS).sum()),
        "columns": {
            key: {"shape": list(shape), "dtype": dtype.name}
            for key, (dtype, shape) in saved.types.items()
        },
    }


def _constructor(saved: Snapshot) -> Callable[..., Buffer]:
    """The saved class with its settings, which have been tried on the smallest such buffer."""
    with saved.checking():
        build = partial(_class(saved), **_settings(saved))
        smallest = build(1, minimum_episode_length=1) if saved.index.by_episode else build(1)
        if saved.types:
            smallest._buffer_core.check_columns(saved.types)
    return partial(build, saved.index.size, n_envs=saved.index.n_envs)


def _class(saved: Snapshot) -> Callable[..., Buffer]:
    index, options, name = saved.index, saved.options, saved.options["class"]
    if isinstance(index, EpisodeIndex):
        checks.check_choice(("EpisodeBuffer",), cls=name)
        ends = bool(options.get("prioritize_ends")) and not options.get("sampler")
        return partial(EpisodeBuffer, minimum_episode_length=index.minimum, prioritize_ends=ends)
    if name == "EnvIndependentReplayBuffer":
        inner = SequentialReplayBuffer if options.get("sequential") else ReplayBuffer
        return partial(EnvIndependentReplayBuffer, buffer_cls=inner)
    return {"ReplayBuffer": ReplayBuffer, "SequentialReplayBuffer": SequentialReplayBuffer}[name]


def _settings(saved: Snapshot) -> dict[str, Any]:
    options, sampler = saved.options, None
    if not isinstance(options["obs_keys"], list):
        raise ValueError("obs_keys is not a list")
    if arguments := {**(options.get("sampler") or {})}:
        sampler = settings_from_dict(arguments)
    meta = as_fields(saved.meta.types)
    plain = {key: options[key] for key in options.keys() & _PLAIN_SETTINGS}
    return plain | {"eviction": saved.index.eviction, "sampler": sampler, "meta_fields": meta}
