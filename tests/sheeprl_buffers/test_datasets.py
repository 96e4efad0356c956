"""Torch datasets and loaders."""

import pickle

import numpy as np
import pytest
import torch

from sheeprl_buffers import EpisodeBuffer, Field, ReplayBuffer
from tests.sheeprl_buffers.builders import CLASSES, FIELDS, ROOT, episodes, make, rows, unpadded


def filled(cls, **options):
    buffer = make(cls, 20, **options)
    buffer.add(episodes(3, 1, 4))
    buffer.add(rows([8, 9], is_first=[1, 0]))
    return buffer


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("device", [None, "cpu"])
def test_episodes_come_whole_and_padded_in_a_batch(cls, device):
    buffer = filled(cls, device=device)
    assert [len(episode["tag"]) for episode in buffer.dataset()] == [3, 1, 4]
    first, second = buffer.dataloader(2, fields=["tag"])
    assert first["tag"][..., 0].tolist() == [[0, 1, 2], [3, 0, 0]] and "actions" not in first
    assert unpadded(second) == [[4, 5, 6, 7]]


@pytest.mark.parametrize("cls", CLASSES)
def test_timesteps_carry_n_step_returns(cls):
    (batch,) = filled(cls).dataloader(99, by="timestep", n_step=2, gamma=0.5)
    found = torch.hstack([batch[key] for key in ("tag", "next_tag", "rewards", "_discounts")])
    expected = [(0, 2, 2, 0), (1, 2, 2, 0), (4, 6, 8, 0.25), (5, 7, 9.5, 0), (6, 7, 7, 0)]
    assert list(map(tuple, found.tolist())) == [*expected, (8, 9, 9, 0.5)]


def test_shuffling_visits_each_row_once_with_its_meta_fields():
    buffer = make(EpisodeBuffer, 99, meta_fields={"goal": Field()})
    buffer.store_episode([{"tag": range(10 * n, 10 * n + 10), "goal": n} for n in range(5)])
    generator = torch.Generator().manual_seed(0)
    loader = buffer.dataloader(8, shuffle=True, by="timestep", generator=generator)
    one, two = (torch.cat([batch["tag"] for batch in loader]).tolist() for _ in range(2))
    assert one != two and sorted(one) == sorted(two) == list(range(50))
    for batch in torch.utils.data.DataLoader(buffer.dataset("timestep"), 8):
        assert (batch["goal"] == batch["tag"] // 10).all()


def test_what_a_dataset_cannot_give_is_refused():
    buffer = filled(ReplayBuffer)
    dataset = buffer.dataset()
    with pytest.raises(ValueError, match="n_step"):
        buffer.dataset("episode", n_step=2)
    with pytest.raises(ValueError, match="memmap=True"):
        pickle.dumps(dataset)
    with pytest.raises(ValueError, match=r"device.*num_workers"):
        filled(ReplayBuffer, device="cpu").dataloader(2, num_workers=1)
    buffer.add(episodes(11))
    with pytest.raises(KeyError, match="overwritten"):
        dataset[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "options", "context"),
    [
        (ReplayBuffer, {}, {}),
        (EpisodeBuffer, {"folder": "live"}, {"multiprocessing_context": "spawn"}),
        (ReplayBuffer, {"shared": True, "fields": FIELDS}, {"multiprocessing_context": "spawn"}),
    ],
    ids=["forked", "mapped", "shared"],
)
def test_workers_read_the_buffer_s_own_rows(cls, options, context, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    buffer = filled(cls, **options)
    loader = buffer.dataloader(2, num_workers=1, persistent_workers=True, timeout=120, **context)
    assert [tags for batch in loader for tags in unpadded(batch)] == [[0, 1, 2], [3], [4, 5, 6, 7]]
    if options:  # a worker with a copy would miss this
        buffer.update(buffer.dataset()[1]["_ids"], {"tag": np.array([[33]])})
        assert unpadded(next(iter(loader)))[1] == [33]
    del loader
    assert buffer.get_all_data()["_lengths"].tolist() == [3, 1, 4]
