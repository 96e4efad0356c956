"""What only a GPU can show. `python -m benchmarks.gpu tests` runs these side by side."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import framework
from framework.algos.sac import SAC
from framework.device.transfer import upload
from sheeprl_buffers import EpisodeBuffer, Prioritized, ReplayBuffer
from tests.algos.batches import agent_of, batch_of
from tests.runs import TINY, changing, differences, halfway, metrics
from tests.sheeprl_buffers.builders import assert_same, make, rows

CUDA = "fabric.accelerator=cuda"
IMAGES = ["env.id=tests.toys:Recall-v0", "env.kwargs={observe:image}"]
BFLOAT16 = "fabric.precision=bf16-mixed"


def assert_graphs_change_nothing(command, capsys):
    eager = framework.train([*command, CUDA, "algo.graphs=False"])
    replayed = framework.train([*command, CUDA])
    assert "Warning" not in capsys.readouterr().err
    assert differences(eager, replayed) == []
    assert differences(eager, framework.train([halfway(replayed)])) == []
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.filterwarnings("error:.*deterministic")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("algo", TINY)
def test_replays_equal_eager_calls_bit_for_bit_and_so_does_a_resume(algo, precision, capsys):
    assert_graphs_change_nothing([*changing(algo), f"fabric.precision={precision}"], capsys)


@pytest.mark.parametrize("algo", ["ppo", "dreamer_v3"])
def test_so_do_they_on_images_between_evaluations(algo, capsys):
    evaluating = "eval.every=60", "eval.episodes=1", "logger.pictures_every=50"
    assert_graphs_change_nothing([*changing(algo), *IMAGES, *evaluating, BFLOAT16], capsys)


@pytest.mark.parametrize("algo", ["ppo", "sac", "dreamer_v1"])
def test_so_do_they_when_compiled(algo, capsys):
    assert_graphs_change_nothing([*changing(algo), "algo.compile=True", BFLOAT16], capsys)


@pytest.mark.parametrize("algo", ["sac", "dreamer_v3"])
def test_so_do_they_with_the_buffer_on_the_gpu(algo, capsys):
    assert_graphs_change_nothing([*changing(algo), "buffer.device=cuda"], capsys)


class ReadsOnTheHost(SAC):
    def update_target(self):
        if self.log_alpha < 100:
            super().update_target()


class WaitsForTheDevice(SAC):
    def update_target(self):
        torch.cuda.synchronize()  # only the driver refuses this one
        super().update_target()


@pytest.mark.parametrize("cls", [ReadsOnTheHost, WaitsForTheDevice])
def test_a_failed_capture_warns_and_loses_nothing(cls, capsys):
    command = [*changing("sac"), CUDA, f"algo._target_={__name__}.{cls.__name__}"]
    eager = framework.train(command)
    assert differences(eager, framework.train([*command, "algo.graphs=True"])) == []
    assert "SAC.learn cannot be captured" in capsys.readouterr().err
    assert_graphs_change_nothing(changing("sac"), capsys)


@pytest.mark.parametrize("algo", TINY)
def test_an_update_never_synchronizes(algo):
    agent = agent_of(*TINY[algo])
    batch = {key: column.cuda() for key, column in batch_of(agent).items()}
    agent.cuda().update(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results, _ = agent.update(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(value.isfinite() for value in results.values())


@pytest.mark.parametrize("algo", ["a2c", "sac", "dreamer_v3"])
def test_the_optimizers_step_as_on_the_cpu(algo):
    def stepped(device):
        agent = agent_of(*TINY[algo], "algo.lr=0.1").to(device)
        optimizer = agent.critic_optimizer if algo == "sac" else agent.optimizer
        for _ in range(3):
            weights = [w for group in optimizer.param_groups for w in group["params"]]
            agent.optimize(optimizer, sum((w + 1).exp().sum() for w in weights))
        return agent.cpu().state_dict()

    assert_close(stepped("cuda"), stepped("cpu"))


@pytest.mark.parametrize("algo", ["ppo", "a2c", "sac", "dreamer_v3"])
def test_a_run_goes_to_the_cpu_and_back_and_says_that_it_is_not_exact(algo, capsys):
    run = framework.train([*TINY[algo], CUDA, "fabric.precision=auto", "algo.total_steps=120"])
    for device, total in (("cpu", 200), ("cuda", 280)):
        before = metrics(run)[-1]["updates"]
        moved = f"fabric.accelerator={device}", f"algo.total_steps={total}"
        framework.train([f"checkpoint.resume_from={run}", *moved])
        assert metrics(run)[-1]["updates"] > before
        assert "not exact: the device was" in capsys.readouterr().err


def test_without_deterministic_kernels_a_resume_says_that_it_is_not_exact(capsys):
    framework.train([halfway(framework.train([*changing("sac"), CUDA, "deterministic=False"]))])
    assert "not exact: deterministic is False" in capsys.readouterr().err


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_actors_serve_a_learner_on_the_gpu(device):
    run = framework.train([*changing("sac"), CUDA, "actors.count=1", f"actors.device={device}"])
    assert metrics(run)[-1]["updates"] > 40


def test_a_lack_of_memory_names_what_helps():
    huge = "algo.per_rank_batch_size=2000000", "algo.hidden_sizes=[100000]", "dry_run=True"
    with pytest.raises(framework.FrameworkError, match=r"out of memory.*per_rank_batch_size"):
        framework.train([*TINY["sac"], CUDA, *huge])


@pytest.mark.parametrize("cls", [ReplayBuffer, EpisodeBuffer])
def test_a_buffer_takes_tensors_and_never_synchronizes(cls):
    on_gpu, in_ram = (make(cls, 80, 2, sampler=Prioritized(), device=d) for d in ("cuda", None))
    times = np.arange(200).reshape(100, 2)
    arrays = rows(times, terminated=times % 70 == 69)
    tensors = arrays | {key: torch.from_numpy(arrays[key]).cuda() for key in ("tag", "actions")}
    torch.cuda.set_sync_debug_mode("error")
    try:
        for buffer, steps in ((on_gpu, tensors), (in_ram, arrays)):
            buffer.add(steps)
            buffer.store(_envs=[1], **{key: value[0, 0] for key, value in steps.items()})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(on_gpu.get_all_rows(), in_ram.get_all_rows())


def test_a_batch_reaches_the_gpu_in_its_own_types():
    frames = torch.randint(256, (4, 64, 64, 3), dtype=torch.uint8)
    (uploaded,) = upload({"rgb": frames.numpy()}, torch.device("cuda")).values()
    assert (uploaded.is_cuda, uploaded.dtype) == (True, torch.uint8)
    assert uploaded.cpu().equal(frames)
