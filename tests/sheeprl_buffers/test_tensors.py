"""A buffer with a `device` takes tensors, and leaves them there."""

import numpy as np
import pytest
import torch

from sheeprl_buffers import EpisodeBuffer, Field, Prioritized, ReplayBuffer, load
from tests.sheeprl_buffers.builders import CLASSES, assert_same, make, rows, streams, tags

OPTIONS = [{"frame_stack": 2, "sampler": Prioritized()}, {"eviction": "random"}]


def as_tensors(steps, device="cpu"):
    keys = steps.keys() & {"tag", "actions", "wide"}
    return steps | {key: torch.from_numpy(steps[key]).to(device) for key in keys}


def fill(buffer, convert):
    """Wraps a ring, and makes an `EpisodeBuffer` widen its lanes, skip an episode and evict."""
    for start, count in [(0, 1), (1, 70), (71, 1), (72, 260), (332, 5)]:
        times = start + np.arange(count)[:, None] + np.zeros(3, int)
        steps = rows(times + 1000 * np.arange(3), terminated=(times + 1) % [7, 75, 999] == 0)
        steps["wide"] = steps["tag"].astype(np.uint64) + np.uint64(2**63)
        buffer.add(convert(steps))
        buffer.store(_envs=np.array([2, 0]), **convert({k: v[0, :2] for k, v in steps.items()}))


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("cls", CLASSES)
def test_tensors_are_stored_as_arrays_are_and_never_read(cls, options):
    in_ram, on_cpu, on_meta = (make(cls, 80, 3, device=d, **options) for d in (None, "cpu", "meta"))
    fill(in_ram, dict)
    fill(on_cpu, as_tensors)
    fill(on_meta, lambda steps: as_tensors(steps, "meta"))  # which has no values to read
    assert_same(on_cpu.get_all_rows(), in_ram.get_all_rows())
    assert on_meta.n_stored == in_ram.n_stored


@pytest.mark.parametrize("cls", [ReplayBuffer, EpisodeBuffer])
def test_a_pending_save_keeps_the_rows_that_tensors_overwrite(cls, tmp_path):
    buffer = make(cls, 4, device="cpu")
    buffer.add(as_tensors(rows(range(4), terminated=[0, 0, 0, 1])))
    pending = buffer.begin_save(tmp_path)
    buffer.add(as_tensors(rows(range(4, 8), terminated=[0, 0, 0, 1])))
    pending.write()
    assert (tags(load(tmp_path)), tags(buffer)) == ([0, 1, 2, 3], [4, 5, 6, 7])


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("actions", torch.zeros(1, 2, 3), "shape"),
        ("actions", torch.full((1, 2, 1), 1e300, dtype=torch.float64), "cannot hold 1e"),
        ("tag", torch.full((1, 2, 1), 0.5), "cannot hold 0.5"),
        ("unknown", torch.zeros(1, 2, 1), "'unknown'"),
    ],
)
def test_a_bad_tensor_is_refused_and_nothing_is_stored(key, value, message):
    buffer = make(ReplayBuffer, 1, 2, device="cpu")
    buffer.add(streams(1, 2))
    for add in (buffer.add, lambda steps: buffer.store(**steps)):
        with pytest.raises((ValueError, KeyError), match=message):
            add(as_tensors(streams(1, 2, start=5)) | {key: value})
    assert tags(buffer) == [0, 1000]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int64, torch.bool])
def test_a_dtype_that_always_fits_is_converted_on_the_device(dtype):
    on_cpu, on_meta = (ReplayBuffer(2, fields={"x": Field(1)}, device=d) for d in ("cpu", "meta"))
    on_cpu.store(x=torch.ones(1, dtype=dtype))
    on_meta.store(x=torch.ones(1, dtype=dtype, device="meta"))
    assert_same(on_cpu.get_all_rows(), {"x": np.ones((1, 1), np.float32)})
    assert on_meta.n_stored == 1


def test_tensors_for_the_host_are_read_and_no_graph_is_kept():
    options = {"meta_fields": {"goal": Field(1)}, "sampler": Prioritized()}
    buffer = make(EpisodeBuffer, 4, device="cpu", **options)
    steps = {key: torch.from_numpy(value) for key, value in rows([1, 2], [0, 1]).items()}
    steps |= {"goal": torch.full((2, 1, 1), 7.0), "_priorities": torch.tensor([[0.0], [1.0]])}
    with torch.inference_mode():
        buffer.add(steps)
    buffer.add(steps | {"actions": steps["actions"].requires_grad_()})
    batch = buffer.sample_sequences(9, 1)
    assert set(batch["tag"].ravel().tolist()) == {2} and set(batch["goal"].ravel().tolist()) == {7}
    assert not batch["actions"].requires_grad


def test_without_a_device_add_takes_only_arrays():
    with pytest.raises(ValueError, match="must be a NumPy array"):
        make(ReplayBuffer, 4).add(as_tensors(streams(1, 1)))
