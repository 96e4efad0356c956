"""The buffers in `pickles/`, and what was asked of each after the first release had opened it.

That release ran this file to write the pickles and `pickles/expected.json`. One pickle names
`Clipped`, so the module keeps its name.
"""

from pathlib import Path

import numpy as np

from sheeprl_buffers import (
    EnvIndependentReplayBuffer,
    EpisodeBuffer,
    Field,
    Prioritized,
    ReplayBuffer,
    SequentialReplayBuffer,
    WithoutReplacement,
)

FIELDS = {
    "tag": Field(1, "int64"),
    **dict.fromkeys(["actions", "rewards"], Field(1)),
    **dict.fromkeys(["is_first", "terminated", "truncated"], Field(1, bool)),
}


class Clipped(ReplayBuffer):
    """A user's subclass, with attributes of its own."""

    def __init__(self, *args, limit=1.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.limit, self._adds = limit, 0

    def add(self, data):
        self._adds += 1
        super().add(data | {"rewards": data["rewards"].clip(-self.limit, self.limit)})


_CLASSES = {
    "ring": ReplayBuffer,
    "sequential": SequentialReplayBuffer,
    "independent": EnvIndependentReplayBuffer,
    "episodes": EpisodeBuffer,
}
_KINDS = {
    "ram": {},
    "mapped": {"memmap": True, "memmap_dir": Path("scratch")},
    "prioritized": {"sampler": Prioritized(0.7, 0.4, final_beta=1.0, anneal_samples=9)},
}
CASES = {f"{c}-{k}": (_CLASSES[c], _KINDS[k]) for c in _CLASSES for k in _KINDS} | {
    "ring-epochs": (ReplayBuffer, {"sampler": WithoutReplacement()}),
    "ring-random": (ReplayBuffer, {"eviction": "random", "sampler": Prioritized()}),
    "ring-frames": (ReplayBuffer, {"frame_stack": 2, "fields": FIELDS, "default_dtype": "f8"}),
    "ring-shared": (ReplayBuffer, {"shared": True, "fields": FIELDS, "sampler": Prioritized()}),
    "ring-device": (ReplayBuffer, {"device": "cpu"}),
    "ring-copy-on-write": (ReplayBuffer, {"memmap": True, "memmap_dir": "s", "memmap_mode": "c"}),
    "ring-subclass": (Clipped, {"limit": 5.0}),
    "ring-empty": (ReplayBuffer, {"sampler": Prioritized()}),
    "ring-cleared": (ReplayBuffer, {}),
    "ring-restored": (ReplayBuffer, {}),
    "independent-windows": (EnvIndependentReplayBuffer, {"buffer_cls": SequentialReplayBuffer}),
    "episodes-meta": (EpisodeBuffer, {"meta_fields": {"goal": Field(2)}, "validation": 0.3}),
    "episodes-random": (EpisodeBuffer, {"eviction": "random", "sampler": WithoutReplacement()}),
    "episodes-ends": (EpisodeBuffer, {"prioritize_ends": True}),
    "episodes-hdf5": (EpisodeBuffer, {"hdf5_dir": "scratch", "compression": "gzip"}),
}


def steps(name, start, stop, envs=(0, 1)):
    """Episodes of five rows, in which environment `e` counts up from `1000 * e`."""
    tags = (np.arange(start, stop)[:, None] + 1000 * np.array(envs))[..., None]
    rows = {"tag": tags, "actions": np.float32(tags + 0.5), "rewards": np.float32(tags)}
    rows |= {"is_first": tags % 5 == 0, "terminated": tags % 5 == 4, "truncated": tags < 0}
    return rows | {"goal": np.float32(tags // [5, 1000])} if name == "episodes-meta" else rows


def build(name):
    """It has wrapped around, been sampled from and saved, and has open episodes."""
    cls, options = CASES[name]
    sizes = (24, 2) if cls is EpisodeBuffer else (12,)
    buffer = cls(*sizes, n_envs=2, obs_keys=["tag"], seed=7, **options)
    if name == "ring-empty":
        return buffer
    buffer.add(steps(name, 0, 17))
    if cls is EnvIndependentReplayBuffer:
        buffer.add(steps(name, 17, 19, envs=[1]), [1])
    if name == "ring-cleared":
        buffer.clear()
        buffer.add(steps(name, 10, 17))
    if name == "ring-restored":  # from another layout, which leaves breaks
        other = ReplayBuffer(6, n_envs=3)
        other.add(steps(name, 0, 6, envs=[2, 3, 4]))
        other.save("other")
        buffer.restore("other")
    drawn = buffer.sample(3)
    if isinstance(buffer.sampler, Prioritized):
        buffer.update_priorities(drawn["_ids"].ravel(), [0.5, 3.0, 7.0])
    if buffer.sampler is None:
        buffer.sample_sequences(1, 3, online=True)
    buffer.save(f"saved-{name}")
    return buffer


def answers(name, buffer):
    """Rows and samples, before and after further adds, as `{question: list}`."""
    found = {}

    def note(question, batch):
        for key in sorted(batch.keys() - {"actions", "is_first", "terminated", "truncated"}):
            found[f"{question} {key}"] = np.asarray(batch[key]).tolist()

    def ask(when):
        counts = [len(buffer), buffer.n_stored, buffer.n_episodes, np.all(buffer.is_memmap)]
        note(when, {"counts": counts})
        if buffer.n_stored:
            note(f"{when}: rows", buffer.get_all_rows())
            note(f"{when}: sample", buffer.sample(3))
        if buffer.n_stored and name != "ring-random":
            note(f"{when}: transitions", buffer.sample_transitions(3, n_step=2))
            note(f"{when}: sequences", buffer.sample_sequences(3, 3, buffer.sampler is None))
        if name == "episodes-meta":
            with buffer.validating():
                note(f"{when}: held out", buffer.get_all_data())

    ask("opened")
    buffer.add(steps(name, 17, 18))
    buffer.add(steps(name, 18, 26))
    ask("added to")
    return found
