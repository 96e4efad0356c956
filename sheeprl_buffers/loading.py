"""Opening a snapshot without a buffer at hand."""

from collections.abc import Callable
from functools import partial
from typing import Any

from . import checks
from .aliases import PathLike, Progress
from .buffer import Buffer
from .env_independent import EnvIndependentReplayBuffer
from .episode import EpisodeBuffer
from .episode_index import EpisodeIndex
from .errors import SnapshotError
from .neighbours import END_FLAGS
from .priorities import Prioritized
from .replay import ReplayBuffer, SequentialReplayBuffer
from .snapshot import Snapshot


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
            buffer._restore(saved, progress)
        except BaseException:
            buffer.close()
            raise
    except MemoryError as error:
        raise SnapshotError(
            f"{saved.path} does not fit in RAM ({error}). Give a memmap_dir."
        ) from error
    return buffer


def verify(path: PathLike) -> None:
    """Check the manifest and every block. Raises `SnapshotError`, naming the first bad file."""
    saved = Snapshot(path)
    _constructor(saved)
    saved.verify()


def _constructor(saved: Snapshot) -> Callable[..., Buffer]:
    index, options = saved.index, saved.options
    name, keys = options.get("class"), options.get("obs_keys")
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise saved.invalid(ValueError("obs_keys is not a list of strings"))
    build: Callable[..., Buffer]
    if name == "EpisodeBuffer" and isinstance(index, EpisodeIndex):
        try:
            checks.require_scalars(saved.types, END_FLAGS if saved.types else (), name)
        except (KeyError, ValueError) as error:
            raise saved.invalid(error) from error
        ends = bool(options.get("prioritize_ends"))
        build = partial(EpisodeBuffer, minimum_episode_length=index.minimum, prioritize_ends=ends)
    elif name == "EnvIndependentReplayBuffer":
        inner = SequentialReplayBuffer if options.get("sequential") else ReplayBuffer
        build = partial(EnvIndependentReplayBuffer, buffer_cls=inner)
    elif name in ("ReplayBuffer", "SequentialReplayBuffer"):
        build = ReplayBuffer if name == "ReplayBuffer" else SequentialReplayBuffer
    else:
        raise saved.invalid(ValueError(f"unknown class {name!r:.40}"))
    try:
        shared = _shared_options(options)
    except (LookupError, TypeError, ValueError) as error:
        raise saved.invalid(error) from error
    return partial(build, index.size, n_envs=index.n_envs, obs_keys=keys, **shared)


def _shared_options(options: dict[str, Any]) -> dict[str, Any]:
    sampler, frame_stack = options.get("sampler"), options.get("frame_stack")
    if sampler is not None:
        sampler = {**sampler}
        sampler = {"Prioritized": Prioritized}[sampler.pop("kind")](**sampler)
    if frame_stack is not None:
        checks.check_positive(frame_stack=frame_stack)
    return {"sampler": sampler, "frame_stack": frame_stack}
