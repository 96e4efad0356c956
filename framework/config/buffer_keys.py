"""Which arguments of a buffer's class a config may set."""

from typing import Any

from framework.config.checks import refuse_unknown
from framework.config.schema import Config
from framework.config.targets import constructor_arguments, locate_subclass
from framework.errors import ConfigError

#: The arguments that a run passes by itself.
SET_BY_RUN = ("buffer_size", "n_envs", "obs_keys", "memmap", "memmap_dir", "seed")
# The loop decides the columns and their stacking, and has no use for the library's other options.
_COLUMN_OPTIONS = ("fields", "meta_fields", "default_dtype", "frame_stack")
_UNUSED_OPTIONS = ("index", "shared", "validation")


def buffer_class(config: Config) -> Any:
    """Returns the buffer class that the config names, and refuses keys that it does not take."""
    from sheeprl_buffers import Buffer, EpisodeBuffer  # most typos need not wait for NumPy

    cls = locate_subclass(config.buffer._target_, Buffer, "buffer._target_")
    allowed = constructor_arguments(cls) - {*SET_BY_RUN, *_COLUMN_OPTIONS, *_UNUSED_OPTIONS}
    allowed |= vars(config.buffer).keys() - {"options"}
    refuse_unknown(config.buffer.options, allowed, "buffer.")
    if config.buffer.options.get("eviction") == "random" and not issubclass(cls, EpisodeBuffer):
        raise ConfigError(
            "'buffer.eviction': learning needs neighbouring rows, which a ring loses if it evicts "
            "at random. With buffer=episode, whole episodes are evicted."
        )
    return cls
