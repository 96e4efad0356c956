"""Frame stacks, in the one layout that agents see: along the last axis, oldest frame first.

So four grey frames `[84, 84, 1]` make `[84, 84, 4]`, and two vectors `[3]` make `[6]`.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.spaces.observations import MASK
from framework.spaces.spaces import Spaces

Frames = dict[str, Any]  # arrays or tensors


def stack_for_acting(
    spaces: Spaces, stacks: Frames, rows: Frames, is_remote: bool = False
) -> Frames:
    """Each observation's stack `[n_envs, ...]` once the frame in `rows` has joined `stacks`.

    An episode's first frame fills its stack. Without stacking, the result is empty.
    `is_remote` says that the rows are on an accelerator, where picking some would wait for it.
    """
    if spaces.frame_stack == 1:
        return {}
    pushed, is_first, depth = {}, rows["is_first"][:, 0], (spaces.frame_stack,)
    xp: Any = torch if isinstance(is_first, Tensor) else np
    for key in spaces.preprocess.shapes:
        if (frame := rows.get(key)) is None:  # a deployed policy gets none of the critic's
            continue
        if key not in stacks:
            pushed[key] = xp.tile(frame, depth)
            continue
        # One flat copy moves every frame down, far faster than slices of the last axis.
        before, width = xp.asarray(stacks[key], device=frame.device), frame.shape[-1]
        stack = xp.empty(before.shape, dtype=before.dtype, device=frame.device)
        stack.reshape(-1)[:-width] = before.reshape(-1)[width:]
        stack[..., -width:] = frame
        if is_remote:
            stack = frame.tile(depth).where(is_first.view(-1, *[1] * (frame.ndim - 1)), stack)
        elif is_first.any():
            stack[is_first] = xp.tile(frame[is_first], depth)
        pushed[key] = stack
    return pushed


def stack_for_learning(spaces: Spaces, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """A sampled batch, with its observations' frames `[..., frame_stack, *frame]` as stacks.

    A buffer stores each frame once and gathers whole frames, which is its quickest read.
    Interleaving them is left to the device. Of an action mask's frames, only the newest counts.
    """
    if spaces.frame_stack == 1:
        return batch
    stacks = {
        name: batch[name].movedim(-len(shape) - 1, -2).flatten(-2)
        for key, shape in spaces.preprocess.shapes.items()
        for name in batch.keys() & {key, f"next_{key}"}
    }
    masks = batch.keys() & {MASK, f"next_{MASK}"} if spaces.action_mask else ()
    return batch | stacks | {name: batch[name][..., -1, :] for name in masks}
