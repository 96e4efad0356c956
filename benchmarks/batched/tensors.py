"""PPO on the batched torch task, with the settings of `exp=ppo_robots` and networks of 64 x 64."""

from argparse import Namespace

from .runs import Table, metrics_of, steps_a_second

MEMBERS, ROLLOUT = (256, 4096), 24


def table(options: Namespace) -> Table:
    yield ["Device", "Members", "Steps a second", "Share of updates", "Last return, of 50"]
    rollouts = 4 if options.device == "cpu" else 40  # graphs are recorded during the first ones
    for members in MEMBERS:
        steps = members * ROLLOUT
        lines = metrics_of(
            f"exp=ppo_robots algo.hidden_sizes=[64,64] fabric.accelerator={options.device} "
            f"env.num_envs={members} algo.per_rank_batch_size={steps // 4} eval.episodes=0 "
            f"algo.total_steps={rollouts * steps} logger.every={steps}"
        )
        score = [line["episode/return"] for line in lines if "episode/return" in line][-1]
        share = lines[-1]["time/update"] / lines[-1]["time/total"]
        rate = steps_a_second(lines)
        yield [options.device, f"{members:,}", f"{rate:,.0f}", f"{share:.0%}", f"{score:.1f}"]
