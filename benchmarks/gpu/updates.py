"""The time of a DreamerV3 update, beside the official code's.

Ours includes sampling the batch, sending it and storing the new latents. The peer's batch is
already on the GPU, since its own loop sends batches ahead from a thread.
"""

from pathlib import Path

from benchmarks.speed.rows import Target

from .options import BFLOAT16, EAGER, GRAPHS, TINY_DREAMER, TUNED, Options, config_of
from .race import race
from .rows import Contender, Row, clocked_run, updates_alone

TITLE = "Updates"
ROWS = ["12m", "200m"]
WORK = f"exp=dreamer_v3 env=pendulum env.num_envs=1 buffer.size=10000 {BFLOAT16}"
LEARNING_STARTS = 100  # enough for a window


def _row(size: str, options: Options) -> Row:
    def words(variant: str) -> list[str]:
        return options.words(f"{WORK} algo=dreamer_v3_{size} {variant}", TINY_DREAMER)

    def ours(variant: str, per_step: int = 20) -> Contender:
        command = clocked_run(words(variant), "benchmarks.speed.training_runs.NoisyScreen")
        return updates_alone(command, LEARNING_STARTS, per_step)

    contenders = {
        "eager": ours(EAGER, per_step=5),  # its updates are slow, and so hide acting sooner
        "graphs": ours(GRAPHS),
        "tuned": ours(TUNED),
        "tuned, not deterministic": ours(f"{TUNED} deterministic=False"),
        "official JAX": Contender(
            ["benchmarks.gpu.official_dreamer", *words("")], 1, 20, peer="dreamerv3"
        ),
    }
    algo = config_of(words("")).algo
    shape = f"{algo['per_rank_batch_size']} x {algo['per_rank_sequence_length']}"
    targets = [Target(1.2, who="tuned"), Target(1 / 1.15, "tuned, not deterministic", "tuned")]
    return Row(f"DreamerV3 {size}, {shape} images, bfloat16, an update", contenders, targets)


def run(options: Options, folder: Path) -> None:
    race([_row(size, options) for size in ROWS if size in options.rows], options, folder)
