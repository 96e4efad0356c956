"""What SheepRL's users type: the spellings that work here too, and the counterparts of the rest.

A counterpart is looked up only for what is refused anyway, so a user's class may have such a key.
`howto/from-sheeprl.md` lists them all.
"""

import os
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from framework.errors import CheckpointError

_SEE = "See howto/from-sheeprl.md."
_WRAPPER = "put a wrapper in env.wrappers"
_NONE = "it has no counterpart"
_FIXED = f"{_NONE}, as each algorithm has its own"

# Patterns, with what to do here. The first that matches counts.
_KEYS = {
    "log_root root_dir run_name exp_name": "write run_dir=FOLDER",
    "checkpoint_path": "write python -m framework eval RUN_FOLDER",
    "metric.log_every": "write logger.every",
    "metric.log_level": "logger=none turns the logger off, and still writes metrics.jsonl",
    "logger@metric.logger metric.logger metric.logger.*": "write logger=mlflow, or another logger",
    "metric metric.*": "see the keys of logger",
    "model_manager model_manager.*": f"{_NONE}; python -m framework export saves a policy",
    "optim optim@* optim.* distribution distribution.*": _FIXED,
    "float32_matmul_precision cublas_workspace_config torch_backends_cudnn_*": _NONE,
    "torch_deterministic torch_use_deterministic_algorithms": "write deterministic",
    "algo.run_test": "eval.episodes=0 turns the last evaluation off",
    "algo.cnn_keys* algo.mlp_keys*": (
        "write env.obs_keys, which is all keys by default; env.pixels=True observes rendered frames"
    ),
    "algo.optimizer.lr algo.*.optimizer.lr": "write algo.lr",
    "algo.optimizer.* algo.*.optimizer.*": (
        "each algorithm has its own optimizer, which a subclass changes (howto/own-networks.md)"
    ),
    "algo.loss_reduction": f"{_NONE}, as losses are always means",
    "algo.world_model.encoder.cnn_channels_multiplier": "write algo.cnn_depth",
    "algo.encoder.dense_* algo.encoder.mlp_* algo.encoder.cnn_* algo.world_model.encoder.*": (
        "write algo.hidden_sizes=[64,64] in PPO and SAC, or algo.hidden_size in Dreamer; "
        "algo.encoder._target_ names a network of your own"
    ),
    "buffer.validate_args": f"{_NONE}, so leave it out",
    "checkpoint.save_last": "leave it out, as a run always saves a checkpoint at its end",
    "algo.compile.enabled": "write algo.compile",
    "algo.dense_units algo.mlp_layers algo.hidden_size": (
        "write algo.hidden_sizes=[64,64] in PPO and SAC, or algo.hidden_size in Dreamer"
    ),
    "algo.dense_act": "write algo.activation=relu",
    "algo.clip_vloss": "write algo.clip_value=0.2",
    "algo.critic.n": "write algo.n_critics",
    "algo.alpha.alpha": "write algo.initial_alpha",
    "algo.world_model.stochastic_size": "write algo.latents",
    "algo.world_model.discrete_size": "write algo.classes",
    "algo.world_model.kl_free_nats": "write algo.free_nats",
    "algo.world_model.recurrent_model.recurrent_state_size": "write algo.recurrent_size",
    "algo.actor.ent_coef": "write algo.ent_coef",
    "algo.per_rank_pretrain_steps buffer.share_data env.frame_stack_dilation": _NONE,
    "buffer.online": "write algo.online",
    "buffer.type": "choose a buffer, as in buffer=episode or buffer=sequential",
    "buffer.load_from_exploration": "write checkpoint.init_buffer",
    "checkpoint.exploration_ckpt_path": "write checkpoint.init_from",
    "env.wrapper.domain_name env.wrapper.task_name": "write env.id=dmc/walker_walk",
    "env.wrapper env.wrapper.*": "write env.id, env.kwargs and env.wrappers",
    "env.clip_rewards env.reward_as_observation env.actions_as_observation*": _WRAPPER,
    "env.mask_velocities": f"{_WRAPPER}; env=blind_cartpole is CartPole without velocities",
}
_OPTIONS = {
    "exp=dreamer_v3_5": "write exp=dreamer_v3, with algo=dreamer_v3_200m env=atari100k for Pong",
    "exp=dreamer_v3*_100k_*": "the nearest is exp=dreamer_v3_atari100k env.id=ALE/MsPacman-v5",
    "exp=dreamer_v3*_dmc_walker_walk": "the nearest is exp=dreamer_v3_dmc_vision",
    "exp=dreamer_v3_*_crafter": "the nearest is exp=dreamer_v3_crafter",
    "algo=dreamer_v3_5 algo=dreamer_v3_5_*M": "write algo=dreamer_v3_1m, and so on up to _400m",
    "algo=dreamer_v3_[SML] algo=dreamer_v3_X[SL]": (
        "the 2023 model has no counterpart; the 2025 one is algo=dreamer_v3_1m, up to _400m"
    ),
    "env=minerl* env=minedojo env=diambra env=super_mario_bros": _NONE,
}


def our_name(name: str, text: str) -> str:
    """Returns the key under which `name=text` means the same here."""
    if name.lstrip("+") == "metric.log_every":
        return "logger.every"
    return "buffer" if name == "buffer.type" and text in ("episode", "sequential") else name


def explain_keys(values: Mapping[Any, Any], prefix: str = "") -> str:
    """Returns an error's message for those of these unknown keys that are SheepRL's, if any is."""
    found = {key: advice for key in _leaves(values, prefix) if (advice := _look_up(_KEYS, key))}
    sentences = [f"'{key}' is SheepRL's key. Here, {advice}." for key, advice in found.items()]
    return " ".join([*sentences, _SEE]) if found else ""


def explain_option(group: str, option: str) -> str:
    """Returns the hint for an option that is missing here, if SheepRL would have found it."""
    if advice := _look_up(_OPTIONS, f"{group}={option}"):
        return f"It is SheepRL's. Here, {advice}. {_SEE}"
    if "SHEEPRL_SEARCH_PATH" in os.environ:
        return "SHEEPRL_SEARCH_PATH is not read here. Name your folder with --config-dir DIR."
    return ""


def explain_checkpoint(path: Path) -> str:
    """Returns an error's message if this is a checkpoint of SheepRL's, or a folder of them.

    It goes by names alone, as those files are pickles.
    """
    if os.path.isdir(path):  # noqa: PTH112 - `Path` raises for a name that is too long
        places = "", "checkpoint/", "version_*/checkpoint/"
        found = [file for place in places for file in path.glob(f"{place}ckpt_*_*.ckpt")]
        what = "holds SheepRL's checkpoints" if found else ""
    elif re.fullmatch(r"ckpt_\d+_\d+\.ckpt", path.name):
        what = "is a checkpoint of SheepRL's"
    else:
        what = "is named like a checkpoint of SheepRL's" if path.suffix == ".ckpt" else ""
    return what and (
        f"'{path}' {what}. Those do not load here, as the networks differ, and nothing was "
        f"unpickled. Evaluate or finish that run with SheepRL, or train again here. {_SEE}"
    )


def refuse_checkpoint(path: str | None) -> None:
    """Refuses such a file at once. A folder is looked into only once it proves not to be ours."""
    if path and path.endswith(".ckpt") and (message := explain_checkpoint(Path(path).expanduser())):
        raise CheckpointError(message)


def _leaves(values: Mapping[Any, Any], prefix: str) -> Iterator[str]:
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"


def _look_up(table: dict[str, str], name: str) -> str:
    for patterns, advice in table.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return advice
    return ""
