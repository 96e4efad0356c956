"""The row that times PPO on 1,024 CartPoles: as one batched simulator, and one by one."""

import io
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from .rows import Row, Target
from .training_runs import tune_sb3

MEMBERS, ROLLOUT, BATCH = 1024, 32, 8192
STEPS = MEMBERS * ROLLOUT
#: But for these sizes, `algo=ppo` has Stable-Baselines3's defaults.
RUN = (
    f"exp=ppo_batched algo=ppo env.num_envs={MEMBERS} algo.rollout_steps={ROLLOUT} "
    f"algo.per_rank_batch_size={BATCH} algo.update_epochs=1 eval.episodes=0"
)


def _ours(vector: bool, rollouts: int, folder: Path) -> Iterator[float]:
    """The time of `STEPS` steps, between a run's first and last line of metrics."""
    import framework

    words = f"{RUN} env.vector={vector} algo.total_steps={rollouts * STEPS} logger.every={STEPS}"
    while True:
        run = Path(tempfile.mkdtemp(dir=folder), "run")
        with redirect_stdout(io.StringIO()):
            framework.train([*words.split(), f"run_dir={run}"])
        first, *_, last = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        yield STEPS * (last["time/total"] - first["time/total"]) / (last["step"] - first["step"])


def _sb3(rollouts: int, folder: Path) -> Iterator[float]:
    from stable_baselines3 import PPO

    from .sb3_cartpoles import CartPoles

    sizes = {"n_steps": ROLLOUT, "batch_size": BATCH, "n_epochs": 1}
    while True:
        agent = PPO("MlpPolicy", CartPoles(MEMBERS), device="cpu", **sizes, **tune_sb3("ppo"))
        agent.learn(STEPS)
        start = time.perf_counter()
        agent.learn((rollouts - 1) * STEPS, reset_num_timesteps=False)
        yield (time.perf_counter() - start) / (rollouts - 1)


ROWS = {
    "ppo_batched": Row(
        f"PPO on {MEMBERS:,} CartPoles, {STEPS:,} steps with their update",
        {"ours": partial(_ours, True, 10), "env.vector=False": partial(_ours, False, 4)},
        {"Stable-Baselines3": partial(_sb3, 10)},
        [Target(5, "env.vector=False"), Target(2)],
        rounds=5,
    )
}
