"""The official DreamerV3's update, at the size of one of our commands, for as long as it is asked.

Run as `python -m benchmarks.gpu.official_dreamer WORD...`. The model is built without the wrapper
that shards it over devices, which newer versions of JAX refuse, and which one GPU does not need.
"""

import os
import sys
from pathlib import Path

import dreamerv3.agent
import elements
import jax
import ninjax
import numpy as np
from embodied.jax import internal, nets
from ruamel.yaml import YAML

from .clock import claim_clock
from .options import config_of

# As in `NoisyScreen` around Pendulum.
OBSERVATIONS = {
    "image": elements.Space(np.uint8, (64, 64, 3)),
    "reward": elements.Space(np.float32),
    **{flag: elements.Space(bool) for flag in ("is_first", "is_last", "is_terminal")},
}
ACTIONS = {"action": elements.Space(np.float32, (1,), -1, 1)}
N_SEEDS = 1000


def their_config(size: str) -> elements.Config:
    presets = YAML(typ="safe").load(Path(dreamerv3.agent.__file__).with_name("configs.yaml"))
    return elements.Config(presets["defaults"]).update(presets[f"size{size}"])


def random_batch(spaces: dict[str, elements.Space], *shape: int) -> dict[str, np.ndarray]:
    """A `consec` of 0 makes each window start from its stored context, as ours do."""
    rng = np.random.default_rng(0)
    batch = {key: np.zeros((*shape, *space.shape), space.dtype) for key, space in spaces.items()}
    batch["image"] = rng.integers(256, size=batch["image"].shape, dtype=np.uint8)
    for key in ("reward", "action"):
        batch[key] = rng.uniform(-1, 1, batch[key].shape).astype(np.float32)
    return batch


def main(words: list[str]) -> None:
    ours = config_of(words)
    config = their_config(ours.choices["algo"].removeprefix("dreamer_v3_"))
    # Its own choice of XLA's flags and of the dtype, which must precede JAX's first array. Others
    # need the GPU's memory too, and the guard against transfers has no bearing on the speed.
    device, dtype = ours.fabric.accelerator, config.jax.compute_dtype
    internal.setup(device, dtype, prealloc=False, transfer_guard=False)
    print(jax.devices(), os.environ["XLA_FLAGS"], np.dtype(nets.COMPUTE_DTYPE))

    model = object.__new__(dreamerv3.agent.Agent)
    context = config.replay_context
    model.__init__(OBSERVATIONS, ACTIONS, elements.Config(**config.agent, replay_context=context))
    n_windows, length = ours.algo["per_rank_batch_size"], ours.algo["per_rank_sequence_length"]
    spaces = OBSERVATIONS | ACTIONS | model.ext_space
    batch = jax.device_put(random_batch(spaces, n_windows, context + length))
    seeds = jax.device_put([np.array([0, i], np.uint32) for i in range(N_SEEDS)])

    carry = jax.jit(lambda: model.init_train(n_windows))()
    state = ninjax.init(model.train)({}, carry, batch, seed=seeds[0])
    trained = tuple(f"{module.path}/" for module in model.modules)
    print(f"{sum(v.size for key, v in state.items() if key.startswith(trained)):,} parameters")

    update = jax.jit(ninjax.pure(model.train), donate_argnums=0)
    results = None
    clock = claim_clock(lambda: jax.block_until_ready((state, results)))
    while True:
        state, results = update(state, carry, batch, seed=seeds[clock.count % N_SEEDS])
        carry = results[0]
        clock.tick()


if __name__ == "__main__":
    main(sys.argv[1:])
