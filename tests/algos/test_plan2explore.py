import pytest
import torch
from torch import tensor

import framework
from framework.algos.dreamer.plan2explore import disagreement
from framework.checkpoint_folder import find_checkpoint
from tests.algos.batches import agent_of, batch_of, trained_by
from tests.runs import TINY, metrics, rows

VERSIONS = ["p2e_dv1", "p2e_dv2", "p2e_dv3"]


def other_losses(agent, batch):
    embeddings = agent.encoder(batch)
    h, z, _ = agent.observe(batch, embeddings)
    return agent.other_losses(batch, embeddings, torch.cat([h, z.flatten(-2)], -1), batch["_mask"])


def test_disagreement_is_the_members_variance():
    assert disagreement(tensor([[1.0, 5], [2, 5], [6, 5]])).item() == (14 / 2 + 0) / 2


def test_the_ensemble_predicts_the_next_embedding_within_episodes():
    agent = agent_of(*TINY["p2e_dv3"], "algo.ensemble_size=2", "algo.intrinsic_scale=10")
    batch, last = batch_of(agent), agent.ensemble.layers[-1]
    with torch.no_grad():  # one member always says 1, and the other 3
        last.weight.zero_(), last.bias.copy_(tensor([1.0, 3]).view(2, 1, 1))
    batch["is_first"][2, 0], batch["_mask"][4, 1] = True, False
    embeddings = torch.arange(5.0).view(5, 1, 1).expand(5, 3, 8)
    features = torch.zeros(5, 3, agent.feature_size)
    losses, results = agent.other_losses(batch, embeddings, features, batch["_mask"])
    assert losses["ensemble"].T.tolist() == [[2, 0, 2, 5], [2, 1, 2, 0], [2, 1, 2, 5]]
    assert results["explorer/disagreement"] == 2
    assert agent.intrinsic_reward(features[0], torch.zeros(3, 2), None).tolist() == [20] * 3


@pytest.mark.parametrize("algo", VERSIONS)
def test_which_losses_train_which_networks(algo):
    agent = agent_of(*TINY[algo])
    losses, _ = other_losses(agent, batch_of(agent))
    assert trained_by(losses["ensemble"], agent) == {"ensemble"}
    assert trained_by(losses["explorer/policy"], agent) == {"explorer.actor"}
    assert trained_by(losses["explorer/value"], agent) == {"explorer.critic"}
    assert trained_by(losses["policy"], agent) == {"behaviour.actor"}


def test_the_explorer_acts_until_its_step_and_never_in_evaluation():
    agent = agent_of(*TINY["p2e_dv3"], "algo.explore_until=30", "algo.total_steps=100")
    batch = batch_of(agent)
    agent.explorer.act, agent.behaviour.act = (lambda *_: "explorer"), (lambda *_: "task")
    for agent.progress, trainer in ((0.29, "explorer"), (0.3, "task")):
        results, _ = agent.update(batch)
        assert (agent.choose(None, True), agent.choose(None, False)) == (trainer, "task")
        assert ("loss/ensemble" in results) == (trainer == "explorer")


def test_the_task_may_be_left_alone_unless_it_is_to_take_over():
    agent = agent_of(*TINY["p2e_dv3"], "algo.learn_task=False", "algo.explore_until=null")
    losses, _ = other_losses(agent, batch_of(agent))
    assert losses.keys() == {"ensemble", "explorer/policy", "explorer/value"}
    with pytest.raises(framework.ConfigError, match=r"needs algo\.learn_task=True"):
        agent_of(*TINY["p2e_dv3"], "algo.learn_task=False")


@pytest.mark.parametrize("algo", VERSIONS)
def test_finetuning_starts_from_the_explorations_weights_and_buffer(algo):
    small = [word for word in TINY[algo][1:] if not word.startswith(("algo.learn_t", "algo.expl"))]
    explored = framework.train([f"exp={algo}_exploration", *small, "algo.total_steps=60"])
    command = f"exp={algo}_finetuning", f"checkpoint.init_from={explored}", "algo.explore_until=0"
    tuned = framework.train([*command, *small, "algo.total_steps=18"])
    before, after = (find_checkpoint(run).state()["agent"] for run in (explored, tuned))
    trained = [key for key in before if "slow_critic" not in key]
    changed = {key.split(".")[0] for key in trained if not before[key].equal(after[key])}
    assert changed >= {"behaviour", "rssm"}
    assert not changed & {"explorer", "ensemble"}
    assert metrics(tuned)[-1]["updates"] == 1  # with no second warm-up
    old, new = rows(explored)["state"], rows(tuned)["state"]
    assert len(new) == len(old) + 20
    assert (new[:31] == old[:31]).all()


def test_a_bare_finetuning_takes_the_newest_exploration(capsys):
    small = TINY["p2e_dv3"][1:]
    with pytest.raises(framework.ConfigError, match="matches runs/p2e_dv3_exploration_"):
        framework.train(["exp=p2e_dv3_finetuning", *small])
    runs = [framework.train([*TINY["p2e_dv3"], "dry_run=True", f"seed={n}"]) for n in (1, 0)]
    framework.train(["exp=p2e_dv3_finetuning", *small, "dry_run=True"])
    assert f"Starting from the weights of {runs[1]}" in capsys.readouterr().out
