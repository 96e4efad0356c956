"""The settings that `sampler=` accepts, and the sampler that each asks for."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from sheeprl_buffers.sampling.base import Sampler
from sheeprl_buffers.sampling.epochs import EpochSampler, WithoutReplacement
from sheeprl_buffers.sampling.prioritized import Prioritized, PrioritySampler

SamplerSettings = Prioritized | WithoutReplacement
#: Snapshots and pickles know settings by the name of their class, so those names are fixed.
SAMPLERS: dict[type[SamplerSettings], type[Sampler]] = {
    Prioritized: PrioritySampler,
    WithoutReplacement: EpochSampler,
}


def sampler_class(settings: object) -> type[Sampler]:
    if settings is None:
        return Sampler
    for kind, cls in SAMPLERS.items():
        if isinstance(settings, kind):
            return cls
    kinds = ", ".join(f"{kind.__name__}()" for kind in SAMPLERS)
    raise ValueError(f"sampler must be {kinds} or None, not {settings}.")


def settings_to_dict(settings: SamplerSettings) -> dict[str, Any]:
    """Those of a user's subclass come back as the built-in class that it extends."""
    kind = next(kind for kind in SAMPLERS if isinstance(settings, kind))
    return {"kind": kind.__name__} | {f.name: getattr(settings, f.name) for f in fields(kind)}


def settings_from_dict(values: Mapping[str, Any]) -> SamplerSettings:
    arguments, kinds = {**values}, {kind.__name__: kind for kind in SAMPLERS}
    return kinds[arguments.pop("kind")](**arguments)
