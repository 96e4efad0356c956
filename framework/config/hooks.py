"""The methods that make an object a callback. It needs no base class."""

HOOKS = ("on_train_start", "on_log", "on_evaluation", "on_checkpoint_saved", "on_train_end")


def has_hook(value: object) -> bool:
    """Whether an object or a class has any of them."""
    return any(callable(getattr(value, hook, None)) for hook in HOOKS)
