"""Frame stacks, in the one layout that agents see: along the last axis, oldest frame first.

So four grey frames `[84, 84, 1]` make `[84, 84, 4]`, and two vectors `[3]` make `[6]`.
"""

import numpy as np
from torch import Tensor

from framework.spaces.observations import Arrays
from framework.spaces.spaces import Spaces


def stack_for_acting(spaces: Spaces, stacks: Arrays, rows: Arrays) -> Arrays:
    """Each observation's stack `[n_envs, ...]` once the frame in `rows` has joined `stacks`.

    An episode's first frame fills its stack. Without stacking, the result is empty.
    """
    if spaces.frame_stack == 1:
        return {}
    pushed, is_first = {}, rows["is_first"][:, 0]
    for key in spaces.observations:
        frame = rows[key]
        if key not in stacks:
            pushed[key] = np.tile(frame, spaces.frame_stack)
            continue
        # One flat copy moves every frame down, far faster than slices of the last axis.
        stack = pushed[key] = np.roll(stacks[key], -frame.shape[-1])
        stack[..., -frame.shape[-1] :] = frame
        if is_first.any():
            stack[is_first] = np.tile(frame[is_first], spaces.frame_stack)
    return pushed


def stack_for_learning(spaces: Spaces, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """A sampled batch, with its observations' frames `[..., frame_stack, *frame]` as stacks.

    A buffer stores each frame once and gathers whole frames, which is its quickest read.
    Interleaving them is left to the device.
    """
    if spaces.frame_stack == 1:
        return batch
    return batch | {
        name: batch[name].movedim(-len(shape) - 1, -2).flatten(-2)
        for key, shape in spaces.observations.items()
        for name in batch.keys() & {key, f"next_{key}"}
    }
