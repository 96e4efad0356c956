"""What the command line chose, and the overrides that follow from it for our runs."""

from dataclasses import dataclass

from framework.config.command import Command
from framework.config.schema import Config

EAGER = "algo.graphs=False algo.compile=False"
GRAPHS = "algo.graphs=True algo.compile=False"
TUNED = "algo.graphs=True algo.compile=True"
BFLOAT16 = "fabric.precision=bf16-mixed"
BOXING = f"exp=dreamer_v3_atari100k env.id=ALE/Boxing-v5 {BFLOAT16}"

TINY_DREAMER = "algo=dreamer_v3_1m algo.per_rank_batch_size=2 algo.per_rank_sequence_length=4"
TINY_BOXING = f"{TINY_DREAMER} algo.learning_starts=20"
TINY_PPO = "env.num_envs=2 algo.rollout_steps=16 algo.per_rank_batch_size=16 algo.update_epochs=1"
TINY_SAC = "algo.per_rank_batch_size=8"


@dataclass(frozen=True)
class Options:
    is_rehearsal: bool
    rows: list[str]
    without: list[str]  # parts of the names of contenders to skip
    overrides: list[str]
    rounds: int
    time_limit: float  # seconds

    @property
    def device(self) -> str:
        return "cpu" if self.is_rehearsal else "cuda"

    def words(self, overrides: str, tiny: str) -> list[str]:
        """The arguments of `python -m framework`, to which a rehearsal adds `tiny`."""
        words = f"{overrides} fabric.accelerator={self.device} eval.episodes=0"
        if self.is_rehearsal:
            words += f" {tiny} algo.compile=False"
        return [*words.split(), *self.overrides]


def config_of(words: list[str]) -> Config:
    return Command(words).config()
