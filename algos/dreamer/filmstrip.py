"""A picture of what a world model expects, under what happened."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .rssm import RSSM

WINDOWS, FRAMES, SEEN = 4, 16, 5


def open_loop(
    rssm: RSSM, h: Tensor, z: Tensor, actions: Tensor, is_first: Tensor
) -> tuple[Tensor, Tensor]:
    """The observed states `[time, batch, ...]`, with all after `n_seen` predicted from actions.

    No model can foresee a reset, so it does see the first frame of each episode.
    """
    h, z = h.clone(), z.clone()
    for t in range(n_seen(len(h)), len(h)):
        predicted = rssm.advance(h[t - 1], z[t - 1], rssm.from_action(actions[t - 1]))
        h[t] = h[t].where(is_first[t], predicted)
        z[t] = z[t].where(is_first[t, ..., None], rssm.latents.sample(rssm.prior(predicted)))
    return h, z


def n_seen(length: int) -> int:
    return min(SEEN, (length + 1) // 2)


def filmstrip(real: Tensor, predicted: Tensor, frame_stack: int) -> Tensor:
    """Two rows of frames for each window, with a white gap where the prediction begins."""
    frames = torch.stack([real, (255 * predicted).round().byte()], 2).chunk(frame_stack, -1)[-1]
    frames = frames[..., :3] if frames.shape[-1] > 2 else frames[..., [0, 0, 0]]
    columns = list(F.pad(frames, (0, 0, 0, 1, 0, 1), value=255).flatten(1, 3))
    columns.insert(n_seen(len(real)), torch.full_like(columns[0][:, :3], 255))
    return torch.cat(columns, 1)
