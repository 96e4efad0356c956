"""A subclass that overrides a method by its released name still changes the algorithm."""

import pytest
import torch
from torch.testing import assert_close

from framework.algos import dreamer
from framework.algos.ppo import PPO
from tests.algos.batches import agent_of, batch_of
from tests.runs import TINY

_ON_POLICY = "judge choose improve prepare rollout_features weigh"
_PPO = f"{_ON_POLICY} minibatches order minibatch_features loss divergence"
_SAC = "policy gaussian follow_critic critic_loss q_target actor_loss"
_DREAMER = (
    "choose observe world_model_losses other_losses for_task task_reward practise imagine "
    "imagine_step assess encode_action"
)
HOOKS = {
    "a2c": f"{_ON_POLICY} loss",
    "ppo_recurrent": f"{_PPO} remember",
    "sac_ae": f"{_SAC} autoencoder_losses",
    "dreamer_v1": _DREAMER,
    "p2e_dv3": f"{_DREAMER} replay_value_loss predict intrinsic_reward",
}
BEHAVIOUR_HOOKS = "policy act gaussian bound judge losses follow_critic"


def override(module, hooks, called):
    """Gives `module` a subclass whose `hooks` note their names and then call `super()`."""

    def hook(name):
        def method(self, *arguments):
            called.add(name)
            return getattr(super(subclass, self), name)(*arguments)

        return method

    subclass = type("Mine", (type(module),), {name: hook(name) for name in hooks.split()})
    module.__class__ = subclass


def act_and_update(agent):
    torch.manual_seed(1)
    agent.rows_lag = True  # or the built-in agents act in NumPy, and subclasses do not
    return agent.update(batch_of(agent))[0]


@pytest.mark.parametrize("algo", HOOKS)
def test_every_released_hook_is_called_and_reaches_our_method_through_super(algo):
    words = TINY[algo] + ["algo.target_kl=9"] * (algo == "ppo_recurrent")
    plain, mine, called = agent_of(*words), agent_of(*words), set()
    override(mine, HOOKS[algo], called)
    assert_close(act_and_update(mine), act_and_update(plain))
    assert_close(list(mine.parameters()), list(plain.parameters()))
    assert called == set(HOOKS[algo].split())


def test_so_are_those_of_a_behaviour():
    agent, called = agent_of(*TINY["dreamer_v2"]), set()
    override(agent.behaviour, BEHAVIOUR_HOOKS, called)
    act_and_update(agent)
    assert called == set(BEHAVIOUR_HOOKS.split())


def test_a_mixin_may_hold_the_override_and_a_later_subclass_may_use_either_name():
    class Mixin:
        def judge(self, features):
            return "mixin"

    class Mixed(Mixin, PPO):
        pass

    class Later(Mixed):
        def policy_and_values(self, features):
            return f"later, {super().policy_and_values(features)}"

    assert Mixed.__new__(Mixed).policy_and_values(None) == "mixin"
    assert Later.__new__(Later).judge(None) == "later, mixin"


def test_a_subclass_may_decide_when_exploring_ends():
    class Done(dreamer.Plan2ExploreV3):
        is_exploring = False

    agent = agent_of(*TINY["p2e_dv3"])
    agent.__class__ = Done
    assert agent.task_shapes_model
    assert "loss/ensemble" not in act_and_update(agent)


def test_a_dream_has_the_critics_outputs_under_their_released_name():
    agent = agent_of(*TINY["dreamer_v1"])
    dream = agent.imagine(agent.behaviour, agent.task_reward, torch.zeros(3, agent.feature_size))
    assert [each.mean().shape for each in dream.judgements] == [(3,)] * agent.settings.horizon
