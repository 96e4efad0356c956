"""How a buffer pickles: by value, or for the child processes of a shared one, by reference."""

import copy
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, Self, SupportsIndex

from sheeprl_buffers.core import Core, CoreOwner, attach, locked
from sheeprl_buffers.pickling.released import upgrade_released
from sheeprl_buffers.pickling.state import core_from_state, core_to_state


class Picklable(CoreOwner):
    """The state is a dict of all attributes, a subclass's too, with the core as plain values."""

    _core_class: type[Core]
    _core_caches: tuple[str, ...] = ()  # the attributes that are built around the core on demand
    _file_per_env = False  # whether each environment has mapped files of its own

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__setstate__ is not Picklable.__setstate__:
            setattr(cls, "_buffer_core", _UpgradedOnUse())  # noqa: B010 - it stands in for a core

    @locked
    def __getstate__(self) -> dict[str, Any]:
        return _attributes(self) | {"_buffer_core": core_to_state(self._buffer_core)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_buffer_core" not in state:
            state = upgrade_released(state, self._file_per_env)
        vars(self).update(state)
        core = state["_buffer_core"]
        adopt(self, core if isinstance(core, Core) else core_from_state(self._core_class, core))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A subclass's `__getstate__` may return its `__dict__`. The core is copied then too."""
        own = self._buffer_core
        reduced = super().__reduce_ex__(protocol)
        state = reduced[2] if len(reduced) > 2 else None
        if not (isinstance(state, dict) and state.get("_buffer_core") is own):
            return reduced
        kept = {name: value for name, value in state.items() if name not in self._core_caches}
        with own.lock():
            core = _CoreCopy(self, core_to_state(own))
        return *reduced[:2], kept | {"_buffer_core": core}, *reduced[3:]

    def __copy__(self) -> Self:
        """A shallow copy would tie two buffers to one core."""
        own = {id(value): value for value in _attributes(self).values()}
        return copy.deepcopy(self, own)


def adopt(buffer: Picklable, core: Core) -> None:
    """Give a buffer its core. Child processes get a shared one by reference."""
    attach(buffer, core)
    if core.shared:
        ForkingPickler.register(type(buffer), _reduce_for_child)


def _attributes(buffer: Picklable) -> dict[str, Any]:
    return {name: value for name, value in vars(buffer).items() if name not in buffer._core_caches}


class _UpgradedOnUse:
    """Makes the core where a subclass's own `__setstate__` took in a released pickle as it was.

    Python asks it only while the buffer has no core.
    """

    def __get__(self, buffer: Picklable | None, cls: type) -> Any:
        if buffer is None or "_chosen" not in vars(buffer):
            raise AttributeError("_buffer_core")
        state = upgrade_released(vars(buffer), buffer._file_per_env)
        vars(buffer).clear()
        Picklable.__setstate__(buffer, state)
        return buffer._buffer_core


class _CoreCopy(NamedTuple):
    """Unpickles as the core of its buffer, whose own `__setstate__` may know nothing of ours."""

    buffer: Picklable
    state: dict[str, Any]

    def __reduce__(self) -> Any:
        return _adopt_copy, (self.buffer, self.state)


def _adopt_copy(buffer: Picklable, state: dict[str, Any]) -> Core:
    adopt(buffer, core_from_state(buffer._core_class, state))
    return buffer._buffer_core


def _reduce_for_child(buffer: Picklable) -> Any:
    if buffer._buffer_core.shared:
        return _attached, (type(buffer), _attributes(buffer))
    return buffer.__reduce_ex__(4)


def _attached(cls: type[Picklable], attributes: dict[str, Any]) -> Picklable:
    buffer = cls.__new__(cls)
    vars(buffer).update(attributes)
    adopt(buffer, buffer._buffer_core)
    return buffer
