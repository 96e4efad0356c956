"""The ring buffer whose environments are added to one by one."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NoReturn

from sheeprl_buffers.aliases import (
    Device,
    PathLike,
    Seed,
    Tensors,
    TensorType,
)
from sheeprl_buffers.buffer import Buffer
from sheeprl_buffers.core import CoreOwner, OneEnvCore, RingCore, attach, locked
from sheeprl_buffers.interop.tensors import get_tensors
from sheeprl_buffers.replay import ReplayBuffer, RingBuffer
from sheeprl_buffers.storing import OneEnvWriter


class EnvIndependentReplayBuffer(RingBuffer):
    """`buffer_size` rows for each environment, where an add may be for only some of them.

    It samples as `buffer_cls` does: rows, or windows with `SequentialReplayBuffer`.

    >>> import numpy as np
    >>> buffer = EnvIndependentReplayBuffer(2, n_envs=2)
    >>> buffer.add({"observations": np.ones((2, 1, 4))}, indices=[1])
    >>> buffer.full, buffer.buffer[1]["observations"].shape
    ((False, True), (2, 1, 4))
    """

    _file_per_env = True
    _saved_as = "EnvIndependentReplayBuffer"

    def __init__(
        self,
        buffer_size: int,
        n_envs: int = 1,
        obs_keys: Sequence[str] = ("observations",),
        memmap: bool = False,
        memmap_dir: PathLike | None = None,
        memmap_mode: str = "r+",
        buffer_cls: type[ReplayBuffer] = ReplayBuffer,
        seed: Seed = None,
        **options: Any,
    ) -> None:
        if not isinstance(buffer_cls, type) or not issubclass(buffer_cls, ReplayBuffer):
            raise ValueError(f"buffer_cls must be ReplayBuffer or a subclass, got {buffer_cls!r}.")
        for method in ("__init__", "add", "sample"):
            if getattr(buffer_cls, method) is not getattr(ReplayBuffer, method):
                raise ValueError(
                    f"buffer_cls {buffer_cls.__name__} overrides {method}, which would never run: "
                    "environments share one storage. Subclass EnvIndependentReplayBuffer instead."
                )
        super().__init__(
            buffer_size, n_envs, obs_keys, memmap, memmap_dir, memmap_mode, seed, **options
        )
        self._buffer_cls, self.batch_axis = buffer_cls, buffer_cls.batch_axis

    @property
    def buffer(self) -> tuple[ReplayBuffer, ...]:
        """A writable one-environment `buffer_cls` over each environment's rows."""
        return tuple(
            _view_class(self._buffer_cls)(self._buffer_core, env) for env in range(self.n_envs)
        )

    @property
    def position(self) -> tuple[int, ...]:
        """For each environment, the slot that its next step will be written to."""
        return tuple(self._positions())

    @property
    @locked
    def full(self) -> tuple[bool, ...]:
        return tuple((self._buffer_core.index.counts == self.buffer_size).tolist())

    @property
    @locked
    def empty(self) -> tuple[bool, ...]:
        return tuple((self._buffer_core.index.counts == 0).tolist())

    @property
    def is_memmap(self) -> tuple[bool, ...]:
        return (self._buffer_core.options.memmap,) * self.n_envs

    def add(
        self,
        data: Mapping[str, Any] | Buffer,
        indices: Iterable[int] | None = None,
        validate_args: bool = False,
    ) -> None:
        """Copy in `[steps, len(indices), ...]` arrays for those environments, by default all."""
        self._row_writer.add(data, indices)

    def sample_tensors(
        self,
        batch_size: int,
        sample_next_obs: bool = False,
        clone: bool = False,
        n_samples: int = 1,
        dtype: TensorType = None,
        device: Device = "cpu",
        from_numpy: bool = False,
        **options: Any,
    ) -> Tensors:
        """`sample`, as tensors."""
        options |= {"sample_next_obs": sample_next_obs, "clone": clone, "n_samples": n_samples}
        return get_tensors(self.sample(batch_size, **options), dtype, device)

    def _describe(self) -> dict[str, Any]:
        return super()._describe() | {"sequential": self.batch_axis == 2}


class _EnvView(CoreOwner):
    """Mixed into `buffer_cls`: one environment of a ring, working on the ring's own parts."""

    def __init__(self, whole: RingCore, env: int) -> None:
        core, self._env = OneEnvCore(whole, env), env
        attach(self, core)
        self._row_writer = OneEnvWriter(core)

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError(
            "One environment's view only adds, stores, samples and edits rows. "
            "Use the whole buffer, or add the view to a new one."
        )

    save = begin_save = restore = clear = close = __reduce_ex__ = _refuse
    store_episode = add_transition = import_hdf5 = _refuse


@cache
def _view_class(buffer_cls: type[ReplayBuffer]) -> Any:
    return type(f"{buffer_cls.__name__}View", (_EnvView, buffer_cls), {})
