"""Storage on a torch device."""

import numpy as np
import pytest
import torch

from sheeprl_buffers import EpisodeBuffer, Prioritized, ReplayBuffer
from tests.sheeprl_buffers.builders import CLASSES, assert_same, episodes, make

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


@pytest.mark.parametrize("cls", CLASSES)
def test_it_gives_as_tensors_what_ram_gives_as_arrays(cls, device, tmp_path):
    on_device, in_ram = (make(cls, 90, sampler=Prioritized(), device=d) for d in (device, None))
    wide = {"wide": np.arange(95, dtype=np.uint64).reshape(95, 1) + np.uint64(2**63)}
    for buffer in (on_device, in_ram):
        buffer.add(episodes(10, 2, 83) | wide)
        batch = buffer.sample_transitions(5)
        buffer.update(batch["_ids"], {"actions": batch["actions"] * 2})
        buffer.update_priorities(batch["_ids"], batch["_weights"] / 3)
    on_device.save(tmp_path)
    on_device.restore(tmp_path)
    for sample in (
        lambda buffer: buffer.sample_transitions(50, n_step=3),
        lambda buffer: buffer.sample_sequences(200, 4),
        lambda buffer: buffer.sample(5, True),
    ):
        tensors = sample(on_device)
        assert {tensor.device.type for tensor in tensors.values()} == {device}
        assert_same({key: value.cpu().numpy() for key, value in tensors.items()}, sample(in_ram))
    assert_same(on_device.get_all_rows(), in_ram.get_all_rows())


def test_an_edit_through_a_view_fails_and_is_not_lost(device):
    ring, episodic = make(ReplayBuffer, 4, device=device), make(EpisodeBuffer, 4, device=device)
    for buffer in (ring, episodic):
        buffer.add(episodes(2))
    with pytest.raises(ValueError, match=r"device.*update"):
        ring["tag"]
    with pytest.raises(ValueError, match="read-only"):
        episodic.buffer[0]["tag"][0] = 5
