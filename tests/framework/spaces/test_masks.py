"""Action masks on their way from an environment to any agent, and to a loaded policy."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import framework
from framework import ConfigError, FrameworkError
from framework.cli import main
from framework.config.command import Command
from framework.device import transfer
from tests.masked import FIRST_LEGAL, FirstLegal, games, masked
from tests.pairwise import pairwise
from tests.runs import TINY, differences, halfway, metrics, rows
from tests.simulators import MODES

BOX, MIXED = spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([3, 2])
WHERE, ACTIONS = ("info", "observation"), ("one", "several", "mixed")


def spaces_of(*words, observation=BOX, actions=MIXED):
    config = Command(["exp=ppo", "env.action_mask=legal", *words]).config().env
    return framework.Spaces(observation, actions, config)


@pytest.mark.parametrize(
    "given",
    [
        [1, 0, 1, 0, 1],
        np.float32([1, 0, 1, 0, 1]),
        torch.tensor([True, False, True, False, True]),
        (np.int8([1, 0, 1]), np.int8([0, 1])),
        [[True, False, True], [False, True]],
    ],
)
def test_a_mask_is_flat_or_has_one_part_for_each_choice(given):
    mask = spaces_of().action_mask.read(None, {"legal": given})
    assert mask.dtype == bool and mask.tolist() == [True, False, True, False, True]


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"legal": [0, 2]}, r"'legal' has 2 values. It needs 5, .*\(1 of 3, 1 of 2\)"),
        ({"legal": [0, -np.inf, 0, 0, 0]}, "'legal' holds -inf"),
        ({"legal": ["yes"] * 5}, "'legal' holds 'yes'"),
        ({"Legal": [1] * 5}, "neither the observation nor `info`.*Did you mean 'Legal'"),
    ],
)
def test_what_is_no_mask_is_refused(info, message):
    with pytest.raises(FrameworkError, match=message):
        spaces_of().action_mask.read(None, info)


@pytest.mark.parametrize(
    ("words", "options", "message"),
    [
        ([], {"actions": BOX}, "is for discrete actions"),
        (["env.action_repeat=2"], {}, "cannot go with env.action_repeat"),
        ([], {"observation": spaces.Dict(x=BOX, legal=BOX)}, "'legal' is Box.*It needs 5"),
        ([], {"observation": spaces.Dict(legal=spaces.MultiBinary(5))}, "leave the policy none"),
    ],
)
def test_settings_that_cannot_work_are_refused(words, options, message):
    with pytest.raises(ConfigError, match=message):
        spaces_of(*words, **options)


def test_a_mask_is_an_input_only_if_obs_keys_names_it():
    space = spaces.Dict(board=BOX, action_mask=spaces.MultiBinary(5))
    words = ["env.action_mask=action_mask", "env.frame_stack=2"]
    assert spaces_of(*words, observation=space).observations == {"board": (4,)}
    both = spaces_of(*words, "env.obs_keys=[board,action_mask]", observation=space)
    assert both.observations == {"board": (4,), "obs_action_mask": (10,)}
    assert both.columns["action_mask"] == ((5,), np.bool_)


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_random_actions_are_uniform_over_the_legal_ones(kind):
    masks = kind(np.tile([True, False, True, False, True], (8, 1)))
    uniform = kind(np.tile(np.arange(8)[:, None] / 8, 2))
    chosen = spaces_of().action_mask.choose(masks, uniform)
    assert chosen.tolist() == [[0, 1]] * 4 + [[2, 1]] * 4


@pytest.mark.parametrize(("mode", "where", "actions"), pairwise((None, *MODES), WHERE, ACTIONS))
def test_no_action_is_illegal_in_the_warm_up_in_training_or_in_evaluation(mode, where, actions):
    game = masked("games", mode=mode) if mode else masked()
    words = f"env.make.where={where}", f"env.make.actions={actions}", "eval.episodes=4"
    run = framework.train([*FIRST_LEGAL, *game, *words])
    assert metrics(run)[-1]["eval/length"] == 6
    stored = rows(run)
    is_last, legal = stored["terminated"][:, 0], stored["action_mask"]
    assert legal.dtype == bool and is_last.any() and legal[is_last].all()
    assert not legal[~is_last].all(1).any()


@pytest.mark.parametrize("mode", MODES[1:])
def test_a_simulators_tensors_are_masked_and_resume_exactly(mode, monkeypatch):
    monkeypatch.setattr(transfer, "is_asynchronous", lambda device: mode != "disabled")
    saves = "checkpoint.every=15", "checkpoint.keep_last=null", "eval.episodes=3"
    whole = framework.train([*FIRST_LEGAL, *masked("TensorGames", mode=mode), *saves])
    assert differences(whole, framework.train([halfway(whole)])) == []


@pytest.mark.slow
@pytest.mark.parametrize("words", ["env.sync_env=False", "actors.count=2", "fabric.devices=2"])
def test_masks_reach_other_processes(words):
    run = framework.train([*FIRST_LEGAL, *masked(actions="several"), words, "algo.total_steps=90"])
    assert rows(run)["action_mask"].sum(1).min() == 3


def test_a_transition_has_the_masks_of_its_own_two_rows_though_frames_are_stacked():
    FirstLegal.batches.clear()
    framework.train([*FIRST_LEGAL, *masked("TensorGames", mode="next_step"), "env.frame_stack=2"])
    for prefix in ("", "next_"):
        batch = FirstLegal.batches[-1]
        member, _, time = batch[f"{prefix}state"][:, 3:].T
        assert batch[f"{prefix}action_mask"].equal((member + time)[:, None] % 2 == torch.arange(2))


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (masked(stuck_at=4), "Environment 0 has no legal action at step 12"),
        (masked("games", stuck_at=2, where="observation"), "Environment 0 .* at step 6"),
        (masked("TensorGames", stuck_at=2), "Environment 1 has no legal action at step 6"),
    ],
)
def test_a_row_with_no_legal_action_is_an_error_that_names_the_step(game, message):
    with pytest.raises(FrameworkError, match=message):
        framework.train([*FIRST_LEGAL, *game])


def test_an_accelerators_empty_mask_is_reported_with_its_own_step(monkeypatch):
    monkeypatch.setattr(transfer, "is_asynchronous", lambda device: True)
    monkeypatch.setattr("tests.masked.TensorGames.checks_actions", False)
    with pytest.raises(FrameworkError, match="Environment 1 has no legal action at step 6"):
        framework.train([*FIRST_LEGAL, *masked("TensorGames", stuck_at=2)])


def test_an_agent_that_ignores_the_mask_is_stopped_before_the_environment_gets_its_action():
    words = "algo.cheats=True", "algo.learning_starts=0"
    with pytest.raises(FrameworkError, match=r"FirstLegal\.act chose an illegal action .* step 0"):
        framework.train([*FIRST_LEGAL, *masked(), *words])


@pytest.mark.parametrize("factory", ["Game", "games"])
def test_a_key_that_the_environment_lacks_is_named(factory):
    with pytest.raises(ConfigError, match=r"'lega' is in neither.*Did you mean 'legal'"):
        framework.train([*FIRST_LEGAL, *masked(factory)[:-1], "env.action_mask=lega"])


def test_a_loaded_policy_takes_the_info_and_names_the_step_with_no_legal_action(trained):
    run = trained(*FIRST_LEGAL, *masked())
    policy, time = framework.load_policy(run), np.zeros(1)
    assert policy(time, {"legal": [0, 0, 1, 1, 0]}) == 3
    with pytest.raises(ValueError, match=r"info\['legal'\].*policy\(observation, info\)"):
        policy(time)
    with pytest.raises(FrameworkError, match="no legal action at step 1 since the policy's reset"):
        policy(time, {"legal": [0] * 5})
    assert main(["eval", str(run), "episodes=2"]) == 0


@pytest.mark.parametrize(("where", "actions"), pairwise(WHERE, ACTIONS[:2]))
def test_a_loaded_policy_plays_a_vector_environment_through_its_last_rows(trained, where, actions):
    policy = framework.load_policy(trained(*FIRST_LEGAL, *masked(where=where, actions=actions)))
    envs = games(2, where=where, actions=actions)
    (observations, info), is_first, is_last = envs.reset(seed=0), np.ones(2), np.zeros(2)
    n_last_rows = 0
    for _ in range(9):
        n_last_rows += is_last.sum()
        actions, is_first = policy.act_batch(observations, is_first, info, is_last), is_last
        assert actions in envs.action_space
        observations, _, is_last, _, info = envs.step(actions)
    assert n_last_rows


def test_an_export_of_the_buffer_keeps_the_masks_and_data_without_any_allows_all(trained, capsys):
    run, empty = trained(*FIRST_LEGAL, *masked()), ["offline=True", "algo.total_steps=2"]
    assert main(["export", str(run), "to=rows.npz"]) == 0
    loaded = framework.train([*FIRST_LEGAL, *masked(), *empty, "buffer.load_from=rows.npz"])
    assert rows(loaded)["action_mask"].sum() == rows(run)["action_mask"].sum()
    np.savez("plain.npz", **{k: v for k, v in np.load("rows.npz").items() if k != "action_mask"})
    loaded = framework.train([*FIRST_LEGAL, *masked(), *empty, "buffer.load_from=plain.npz"])
    assert rows(loaded)["action_mask"].all() and "gives no action masks" in capsys.readouterr().err


def test_a_resume_cannot_drop_the_mask(trained):
    run = trained(*TINY["ppo"], *masked(), "algo.total_steps=32")
    changed = "env.action_mask=null", "algo.total_steps=64"
    with pytest.raises(FrameworkError, match=r"Cannot change env\.action_mask"):
        framework.train([f"checkpoint.resume_from={run}", *changed])
