"""The methods that make an object a callback. It needs no base class."""

#: Each with its arguments.
HOOKS = {
    "on_train_start": ("run",),
    "on_log": ("run", "metrics"),
    "on_evaluation": ("run", "metrics"),
    "on_checkpoint_saved": ("run", "path"),
    "on_train_end": ("run",),
}


def has_hook(value: object) -> bool:
    """Whether an object or a class has any of them."""
    return any(callable(getattr(value, hook, None)) for hook in HOOKS)
