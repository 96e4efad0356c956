"""Graphs and a GPU's lag, on the CPU, with a recorder that freezes what a CUDA graph does."""

import math

import pytest
import torch

import framework
from framework.algos.sac import SAC
from framework.checkpoint.checkpoint_folder import find_checkpoint
from framework.device import graphs
from framework.training.interval_metrics import IntervalMetrics
from tests import recording
from tests.algos.batches import DISTINCT_ALGOS, agent_of
from tests.recording import Recorder
from tests.runs import TINY, changing, differences, halfway, metrics, steps

IMAGES = ["env.id=tests.toys:Recall-v0", "env.kwargs={observe:image}"]


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    recording.as_on_a_gpu(monkeypatch)


def assert_graphs_change_nothing(command, capsys):
    eager = framework.train([*command, "algo.graphs=False"])
    assert Recorder.replays == 0
    replayed = framework.train(command)
    assert Recorder.replays > metrics(replayed)[-1]["updates"] > 4
    assert differences(eager, replayed) == []
    assert differences(eager, framework.train([halfway(replayed)])) == []
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("algo", DISTINCT_ALGOS)
def test_replays_equal_eager_calls_bit_for_bit_and_so_does_a_resume(algo, capsys):
    assert_graphs_change_nothing(changing(algo), capsys)


@pytest.mark.slow
def test_so_do_replays_on_images_in_bfloat16_between_evaluations(capsys):
    evaluating = "eval.every=60", "eval.episodes=1", "fabric.precision=bf16-mixed"
    assert_graphs_change_nothing([*changing("dreamer_v3"), *IMAGES, *evaluating], capsys)


def test_every_built_in_agent_allows_graphs():
    assert [a for a in TINY if not vars(type(agent_of(*TINY[a]))).get("allows_graphs")] == []


class Frozen(SAC):
    """It breaks the contract, with a number that changes and that no graph can see."""

    def actor_loss(self, features, alpha):
        return super().actor_loss(features, alpha * self.actor_optimizer.param_groups[0]["steps"])


class ReadsOnTheHost(SAC):
    def update_target(self):  # at the very end, when both optimizers have stepped
        if self.log_alpha < 100:
            super().update_target()


class ReadsProgress(SAC):
    def actor_loss(self, features, alpha):
        return super().actor_loss(features, alpha * self.annealed(1.0))


class PassesANumber(SAC):
    def update(self, batch):
        return self.learn(batch, 1 + self.progress)


def sac_as(cls, *overrides):
    target = f"algo._target_={__name__}.{cls.__name__}"
    return framework.train([*TINY["sac"], target, "algo.total_steps=100", *overrides])


def test_a_subclass_gets_graphs_only_if_it_asks_and_the_recorder_then_freezes_its_numbers():
    unasked = sac_as(Frozen)
    assert Recorder.replays == 0
    assert differences(unasked, sac_as(Frozen, "algo.graphs=True")) != []


@pytest.mark.parametrize(
    ("cls", "cause"),
    [(ReadsOnTheHost, "needs the host"), (ReadsProgress, "freeze"), (PassesANumber, "changing")],
)
def test_a_failed_capture_warns_and_loses_nothing(cls, cause, capsys):
    assert differences(sac_as(cls), sac_as(cls, "algo.graphs=True")) == []
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "Warning" in line]
    assert "SAC.learn cannot be captured" in warning
    assert cause in warning


def test_outputs_outlive_the_next_replay():
    class Doubler(torch.nn.Module):
        @framework.capturable
        def forward(self, x, *, plus):
            return {"y": 2 * x + plus}

    doubler = Doubler()
    with graphs.capturing(doubler, Recorder(torch.device("cpu"))):
        results = [doubler(torch.tensor(x), plus=x % 2)["y"] for x in range(8)]
    assert (results, Recorder.replays) == ([0, 3, 4, 7, 8, 11, 12, 15], 4)


def test_metrics_are_read_only_for_a_log_line_or_a_save(monkeypatch):
    counts, read = [], IntervalMetrics.refuse_non_finite

    def note(self):
        counts.append(len(self._pending))
        read(self)

    monkeypatch.setattr(IntervalMetrics, "refuse_non_finite", note)
    framework.train([*TINY["sac"], "algo.total_steps=120", "logger.every=60"])
    assert [count for count in counts if count] == [12, 18]


class Diverges(SAC):
    def update(self, batch):
        results, new_values = super().update(batch)
        is_late = self.progress > 0.55
        return results | {"loss/critic": torch.tensor(math.nan if is_late else 1.0)}, new_values


def test_a_nan_that_nobody_has_read_yet_never_reaches_a_checkpoint(tmp_path):
    with pytest.raises(framework.FrameworkError, match="'loss/critic' became nan at step 58"):
        sac_as(Diverges, "checkpoint.every=20", "run_dir=run")
    assert steps(tmp_path / "run") == [20, 40]


@pytest.mark.parametrize("algo", ["dreamer_v3", "p2e_dv2", "sac", "ppo"])
def test_updates_on_weights_that_are_nan_end_in_a_message(algo):
    with pytest.raises(framework.FrameworkError, match=r"(?i)\b(nan|inf)\b"):
        framework.train([*TINY[algo], "algo.lr=1e30", "algo.total_steps=200"])


@pytest.mark.parametrize(
    "change", ["algo.per_rank_sequence_length=6", "buffer=episode", "buffer.checkpoint=False"]
)
def test_a_resume_may_change_what_the_batch_under_way_was_sampled_for(change, trained):
    # The last word keeps this run apart from those that other files train without a GPU's lag.
    run = trained(*TINY["dreamer_v3"], "algo.total_steps=100", "algo.graphs=auto")
    assert find_checkpoint(run).state()["ranks"][0]["under_way"]["batch"]
    before = metrics(run)[-1]["updates"]
    framework.train([f"checkpoint.resume_from={run}", "algo.total_steps=180", change])
    assert metrics(run)[-1]["updates"] > before
