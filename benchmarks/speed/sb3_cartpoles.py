"""Gymnasium's batched CartPole as a `VecEnv` of Stable-Baselines3. Only the peers import it."""

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from stable_baselines3.common.vec_env import VecEnv


class CartPoles(VecEnv):
    """A `VecEnv` resets in the step that ends an episode, which the simulator does a step later."""

    def __init__(self, num_envs: int) -> None:
        self._env = env = CartPoleVectorEnv(num_envs)
        super().__init__(num_envs, env.single_observation_space, env.single_action_space)

    def reset(self):
        return self._env.reset(seed=0)[0]

    def step_async(self, actions):
        self._actions = actions

    def step_wait(self):
        env = self._env
        observations, rewards, terminated, truncated, _ = env.step(self._actions)
        dones, infos = terminated | truncated, [{}] * self.num_envs
        for i in np.flatnonzero(truncated & ~terminated):  # PPO reads no other info
            infos[i] = {"terminal_observation": observations[i].copy(), "TimeLimit.truncated": True}
        env.state[:, dones] = starts = env.np_random.uniform(env.low, env.high, (4, dones.sum()))
        observations[dones], env.steps[dones], env.prev_done[:] = starts.T, 0, False
        return observations, rewards, dones, infos

    def close(self):
        self._env.close()

    def get_attr(self, attr_name, indices=None):
        return [getattr(self._env, attr_name)] * self.num_envs

    def _refuse(self, *arguments, **options):
        raise NotImplementedError("The members are not objects of their own.")

    set_attr = env_method = env_is_wrapped = _refuse
