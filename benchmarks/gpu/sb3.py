"""Stable-Baselines3 on the work of one of our commands: `python -m benchmarks.gpu.sb3 WORD...`."""

import sys

import gymnasium as gym
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

from benchmarks.speed.training_runs import tune_sb3
from framework.config.schema import Config

from .clock import Clocked
from .options import config_of


def sac(config: Config) -> SAC:
    algo = config.algo
    return SAC(
        "MlpPolicy",
        Clocked(gym.make(config.env.id)),
        learning_rate=algo["lr"],
        learning_starts=algo["learning_starts"],
        batch_size=algo["per_rank_batch_size"],
        device=config.fabric.accelerator,
        **tune_sb3("sac"),
    )


def ppo_atari(config: Config) -> PPO:
    algo, env = config.algo, config.env

    def make_env() -> gym.Env:
        return Clocked(AtariWrapper(gym.make(f"ale_py:{env.id}", **env.kwargs)))

    vector = DummyVecEnv if env.sync_env else SubprocVecEnv
    return PPO(
        "CnnPolicy",
        VecFrameStack(vector([make_env] * env.num_envs), env.frame_stack),
        learning_rate=algo["lr"],
        n_steps=algo["rollout_steps"],
        batch_size=algo["per_rank_batch_size"],
        n_epochs=algo["update_epochs"],
        clip_range=algo["clip_coef"],
        clip_range_vf=algo["clip_value"],
        ent_coef=algo["ent_coef"],
        vf_coef=algo["vf_coef"],
        device=config.fabric.accelerator,
        **tune_sb3("ppo"),
    )


def main(words: list[str]) -> None:
    config = config_of(words)
    torch.set_num_threads(config.num_threads)
    agent = sac(config) if "exp=sac" in words else ppo_atari(config)
    # Asked for a GPU that it cannot find, it would take the CPU without a word.
    assert agent.device.type == config.fabric.accelerator, agent.device
    trained = (p for name, p in agent.policy.named_parameters() if "target" not in name)
    print(f"{sum(p.numel() for p in trained):,} parameters")
    agent.learn(config.algo["total_steps"])


if __name__ == "__main__":
    main(sys.argv[1:])
