"""Draws a world model's open-loop predictions under the frames that were observed."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

from framework.agent import Tensors

from .rssm import RSSM

if TYPE_CHECKING:
    from .agent import Dreamer

SEQUENCES, FRAMES = 4, 16  # in a picture
CONTEXT = 5  # the frames that the model observes before it predicts


def open_loop_pictures(agent: "Dreamer", batch: Tensors) -> Tensors:
    """One picture for each image in the observation, of the first sequences of `batch`."""
    whole = {key: batch[key][: FRAMES + 1, :SEQUENCES] for key in batch if batch[key].ndim > 1}
    h, z, _ = agent.observe(whole, agent.encoder(whole))
    rows = {key: column[1:] for key, column in whole.items()}
    actions = agent.encode_action(rows["actions"])
    h, z = open_loop(agent.rssm, h[1:], z[1:], actions, rows["is_first"])
    predicted = agent.decoder(h, z.flatten(-2))
    return {
        f"open_loop/{key}": comparison_image(rows[key], predicted[key], agent.spaces.frame_stack)
        for key in agent.decoder.image_keys
    }


def open_loop(
    rssm: RSSM, h: Tensor, z: Tensor, actions: Tensor, is_first: Tensor
) -> tuple[Tensor, Tensor]:
    """Replaces the states `[time, batch, ...]` after the context with predictions from actions.

    No model can foresee a reset, so it does see the first frame of each episode.
    """
    h, z = h.clone(), z.clone()
    for t in range(context_length(len(h)), len(h)):
        predicted = rssm.advance(h[t - 1], z[t - 1], rssm.from_action(actions[t - 1]))
        h[t] = h[t].where(is_first[t], predicted)
        z[t] = z[t].where(is_first[t, ..., None], rssm.latents.sample(rssm.prior(predicted)))
    return h, z


def context_length(length: int) -> int:
    return min(CONTEXT, (length + 1) // 2)


def comparison_image(real: Tensor, predicted: Tensor, frame_stack: int) -> Tensor:
    """Two rows of frames for each sequence, with a white gap where the prediction begins."""
    frames = torch.stack([real, (255 * predicted).round().byte()], 2).chunk(frame_stack, -1)[-1]
    frames = frames[..., :3] if frames.shape[-1] > 2 else frames[..., [0, 0, 0]]
    columns = list(F.pad(frames, (0, 0, 0, 1, 0, 1), value=255).flatten(1, 3))
    columns.insert(context_length(len(real)), torch.full_like(columns[0][:, :3], 255))
    return torch.cat(columns, 1)
