"""The time of an environment's step with its share of the updates, once learning has started.

The rounds are short, so their median holds no checkpoint.
"""

from pathlib import Path

from benchmarks.speed.rows import Target

from .options import BOXING, EAGER, TINY_BOXING, TINY_PPO, TINY_SAC, TUNED, Options, config_of
from .race import race
from .rows import Contender, Row, Share, clocked_run, updates_alone

TITLE = "Steps"
VARIANTS = {"eager": EAGER, "tuned": TUNED}
SB3 = "benchmarks.gpu.sb3"


def _sac(options: Options) -> Row:
    def words(variant: str = "") -> list[str]:
        return options.words(f"exp=sac algo=sac algo.total_steps=1000000 {variant}", TINY_SAC)

    steps = config_of(words()).algo["learning_starts"] + 1, 20 if options.is_rehearsal else 250
    contenders = {
        name: Contender(clocked_run(words(variant)), *steps) for name, variant in VARIANTS.items()
    }
    contenders["Stable-Baselines3"] = Contender([SB3, *words()], *steps, peer="stable_baselines3")
    return Row("SAC on Pendulum, a step with its update", contenders, [Target(4, who="tuned")])


def _ppo_atari(options: Options) -> Row:
    def words(overrides: str = "") -> list[str]:
        return options.words(f"exp=ppo_atari {overrides}", TINY_PPO)

    config = config_of(words())
    rollout, n_envs = config.algo["rollout_steps"], config.env.num_envs
    # Rounds begin in the middle of a rollout, so that each holds two whole updates.
    steps, contenders = (rollout + rollout // 2, 2 * rollout, n_envs), {}
    for suffix, where in {"": "env.sync_env=True", ", subprocesses": "env.sync_env=False"}.items():
        for name, variant in VARIANTS.items():
            contenders[name + suffix] = Contender(clocked_run(words(f"{variant} {where}")), *steps)
        peer = Contender([SB3, *words(where)], *steps, peer="stable_baselines3")
        contenders["Stable-Baselines3" + suffix] = peer
    targets = [Target(4, who="tuned"), Target(4, who="tuned, subprocesses")]
    return Row(f"PPO on Pong, {n_envs} environments, a step", contenders, targets)


def _atari100k(options: Options) -> Row:
    def words(variant: str = "") -> list[str]:
        return options.words(f"{BOXING} {variant}", TINY_BOXING)

    algo = config_of(words()).algo
    start, ratio = algo["learning_starts"], algo["replay_ratio"]
    alone = updates_alone(clocked_run(words(TUNED)), start)
    contenders = {
        "eager": Contender(clocked_run(words(EAGER)), start + 1, round(4 / ratio)),
        "tuned": Contender(clocked_run(words(TUNED)), start + 1, round(20 / ratio)),
        # Counted in the steps that would have earned its updates.
        "tuned, updates alone": alone._replace(work_per_step=alone.work_per_step / ratio),
    }
    targets = [Share(0.85, "tuned, updates alone", "tuned")]
    return Row(f"DreamerV3 on Atari100k, a step with {ratio:g} updates", contenders, targets)


ROWS = {"sac": _sac, "ppo_atari": _ppo_atari, "atari100k": _atari100k}


def run(options: Options, folder: Path) -> None:
    race([row(options) for key, row in ROWS.items() if key in options.rows], options, folder)
