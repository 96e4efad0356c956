"""Random calls on a buffer, checked against lists and a twin in RAM that is never saved."""

import itertools
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
)

from sheeprl_buffers import (
    EnvIndependentReplayBuffer,
    EpisodeBuffer,
    NotEnoughData,
    Prioritized,
    WithoutReplacement,
    load,
)
from tests.sheeprl_buffers.builders import (
    FIELDS,
    assert_same,
    make,
    rows,
    tags,
    unpadded,
    windows,
)
from tests.sheeprl_buffers.list_models import (
    EpisodeModel,
    RandomEpisodesModel,
    RandomRowsModel,
    RingModel,
    ends,
    split_into_episodes,
)

SAMPLERS = {
    "uniform": None,
    "prioritized": Prioritized(0.7, 0.2, 1.0, anneal_samples=10),
    "epochs": WithoutReplacement(),
}


class Machine(RuleBasedStateMachine):
    def __init__(self, cls, storage, sampler, eviction, frame_stack):
        super().__init__()
        self.cls, self.storage, self.episodic = cls, storage, cls is EpisodeBuffer
        self.options = {
            "sampler": SAMPLERS[sampler],
            "eviction": eviction,
            "frame_stack": frame_stack,
        }
        self.random, self.stacked, self.epochs = (
            eviction == "random",
            frame_stack,
            sampler == "epochs",
        )
        self.scattered = self.random and not self.episodic
        self.size = self.n_envs = self.minimum = 1
        self.root, self.count = tempfile.TemporaryDirectory(), 0
        self.tag_of = {}

    def teardown(self):
        self.root.cleanup()

    def fresh(self):
        self.count += 1
        return self.count

    def folder(self):
        return Path(self.root.name, str(self.fresh()))

    def new_buffer(self):
        options, folder = self.options, self.folder() if "mapped" in self.storage else None
        if "shared" in self.storage:
            options = options | {"shared": True, "fields": FIELDS}
        elif self.storage == "device":
            options = options | {"device": "cpu"}
        elif self.storage == "hdf5":
            compression = [None, "gzip", "lzf"][self.n_envs - 1]
            options = options | {"hdf5_dir": self.folder(), "compression": compression}
        return make(self.cls, self.size, self.n_envs, folder, self.minimum, **options)

    def new_model(self):
        if self.episodic:
            model = RandomEpisodesModel if self.random else EpisodeModel
            return model(self.size * self.n_envs, self.n_envs, self.minimum)
        return (RandomRowsModel if self.random else RingModel)(self.size, self.n_envs)

    def live(self):
        return {row["tag"]: row for run in self.model.runs() for row in run}

    def drawable(self, run, start):
        """With stacks of two, a run's first row needs no earlier frame only if it is `is_first`."""
        return not self.stacked or start > 0 or run[0]["is_first"]

    def follow_evictions(self):
        if self.random:
            self.model.keep(set(tags(self.twin)))

    def refused(self, method, *arguments, **options):
        """Whether the call needs neighbours that are not kept. If so, it must say that."""
        if self.scattered:
            with pytest.raises(ValueError, match=f"{method}.*eviction='random'"):
                getattr(self.buffer, method)(*arguments, **options)
        return self.scattered

    def on_both(self, method, *arguments, **options):
        """The buffer's answer, which must be the twin's too; None if there is not enough data."""
        try:
            answer = getattr(self.buffer, method)(*arguments, **options)
        except NotEnoughData:
            return None  # the twin is not asked, so a refusal that changes anything shows later
        answer = {key: np.asarray(value) for key, value in (answer or {}).items()}
        assert_same(answer, getattr(self.twin, method)(*arguments, **options) or {})
        if self.stacked:
            self.unstack(answer)
        if "_ids" in answer:
            pairs = zip(answer["_ids"].ravel().tolist(), answer["tag"].ravel(), strict=True)
            assert all(self.tag_of.setdefault(id_, tag) == tag for id_, tag in pairs)
        return answer

    def unstack(self, answer):
        earlier = {0: 0}  # padding
        for episode in itertools.chain(*map(split_into_episodes, self.model.runs())):
            own = [row["tag"] for row in episode]
            earlier |= zip(own, own[:1] + own, strict=False)
        for key in answer.keys() & {"tag", "next_tag", "future_tag"}:
            assert all(earlier[new] == old for old, new in answer[key].reshape(-1, 2).tolist())
            answer[key] = answer[key][..., -1, :]

    @initialize(
        size=st.sampled_from([9, 4, 1, 40]),
        n_envs=st.integers(1, 3),
        short=st.booleans(),
        first_steps=st.sampled_from([30, 30, 1]),
        seed=st.integers(0, 999),
    )
    def start(self, size, n_envs, short, first_steps, seed):
        self.size, self.n_envs, self.minimum = size, n_envs, 1 if short else min(size, 3)
        self.buffer = self.new_buffer()
        self.twin = make(self.cls, size, n_envs, None, self.minimum, **self.options)
        self.model = self.new_model()
        self.add(first_steps, seed)  # Hypothesis may leave the rule out of a whole example

    @rule(steps=st.sampled_from([1, 1, 2, 5, 11, 70]), seed=st.integers(0, 999))
    def add(self, steps, seed):
        rng, envs, chosen = np.random.default_rng(seed), range(self.n_envs), ()
        if self.cls in (EnvIndependentReplayBuffer, EpisodeBuffer) and seed % 3 == 1:
            envs = rng.permutation(self.n_envs)[: rng.integers(self.n_envs) + 1].tolist()
            chosen = (envs,)
        new = [[self.fresh() for _ in envs] for _ in range(steps)]
        data = rows(new, *(rng.random((3, steps, len(envs))) < rng.choice([0, 0.02, 0.2])))
        self.on_both("add", data, *chosen)
        for step in range(steps):
            for place, env in enumerate(envs):
                self.model.add(env, {key: value[step, place, 0] for key, value in data.items()})
        self.follow_evictions()

    @rule(n_step=st.integers(1, 3))
    def sample_transitions(self, n_step):
        if self.refused("sample_transitions", 8):
            return
        legal = {}
        for run in self.model.runs():
            for start, row in enumerate(run):
                last, total, taken = row, 0, 0
                for following in run[start + 1 : start + 1 + n_step]:
                    if ends(last) or following["is_first"]:
                        break
                    last, total = following, total + 0.5**taken * following["rewards"]
                    taken += 1
                if taken and self.drawable(run, start):
                    discount = 0 if last["terminated"] else 0.5**taken
                    legal[row["tag"]] = [row["actions"], last["tag"], total, discount]
        batch = self.on_both("sample_transitions", 8, n_step, gamma=0.5)
        assert (batch is not None) == bool(legal)
        if batch:
            keys = "tag", "actions", "next_tag", "rewards", "_discounts"
            for tag, *rest in np.hstack([batch[key] for key in keys]).tolist():
                assert rest == legal[tag]

    @rule(length=st.integers(1, 5), online=st.booleans())
    def sample_sequences(self, length, online):
        if self.refused("sample_sequences", 3, length):
            return
        legal = {
            tuple(row["tag"] for row in run[start : start + length])
            for run in self.model.runs()
            for start in range(max(len(run) - length + 1, self.episodic and bool(run)))
            if self.drawable(run, start)
        }
        batch = self.on_both("sample_sequences", 3, length, online=online and not self.epochs)
        assert (batch is not None) == bool(legal)
        if batch:
            assert set(windows(batch)) <= legal
            assert_same(self.buffer.get(batch["_ids"]), {key: batch[key] for key in rows([0])})

    @rule(length=st.integers(1, 3), following=st.booleans(), online=st.booleans())
    def sample(self, length, following, online):
        if self.refused("sample", 4, True):
            length, following, online = 1, False, False
        length, online = length if self.buffer.batch_axis == 2 else 1, online and not self.epochs
        by_episode = self.episodic and not self.buffer.sampler
        runs = [run for _, run in self.model.finished] if self.episodic else self.model.runs()
        legal = {
            tuple(row["tag"] for row in run[start : start + length + following])
            for run in runs
            for start in range(len(run) - length - following + 1)
            if self.drawable(run, start)
        }
        batch = self.on_both("sample", 4, following, sequence_length=length, online=online)
        if by_episode:  # an episode is drawn first, and only one whose first row can be
            runs = [run for run in runs if len(run) >= length + following and self.drawable(run, 0)]
        assert (batch is not None) == bool(legal and runs)
        if batch:
            found = batch["tag"].reshape(length, 4)
            if following:
                found = np.vstack([found, batch["next_tag"].reshape(length, 4)[-1]])
            assert set(map(tuple, found.T.tolist())) <= legal

    @rule(length=st.integers(1, 4), cutoff=st.sampled_from(["hard", "soft"]))
    def sample_pairs(self, length, cutoff):
        if self.refused("sample_pairs", 6, length):
            return
        legal = {
            (row["tag"], offset, later["tag"])
            for run in self.model.runs()
            for episode in split_into_episodes(run)
            for start, row in enumerate(episode)
            for offset, later in enumerate(episode[start : start + length])
            if cutoff == "soft" or start + length <= len(episode)
            if self.drawable(run, row is not run[0])
        }
        batch = self.on_both("sample_pairs", 6, length, 0.8, cutoff)
        assert (batch is not None) == bool(legal)
        if batch:
            found = batch["tag"][:, 0], batch["_offsets"], batch["future_tag"][:, 0]
            assert set(zip(*found, strict=True)) <= legal

    @rule(length=st.integers(1, 4))
    def sample_history(self, length):
        if self.refused("sample_history", 6, length):
            return
        legal = {
            tuple(row["tag"] for row in episode[:stop][-length:])
            for run in self.model.runs()
            for episode in split_into_episodes(run)
            for stop in range(1, len(episode) + 1)
            if stop >= length + bool(self.stacked) or episode[0] is not run[0] or run[0]["is_first"]
        }
        batch = self.on_both("sample_history", 6, length)
        assert (batch is not None) == bool(legal)
        if batch:
            assert set(windows(batch)) <= legal and batch["_mask"][-1].all()

    @rule(length=st.integers(1, 6))
    def sample_recent(self, length):
        if self.refused("sample_recent", length):
            return
        newest = [[] for _ in range(self.n_envs)]
        for env, run in [*getattr(self.model, "finished", ()), *enumerate(self.model.open)]:
            newest[env] = [*newest[env], *(row["tag"] for row in run)][-length:]
        batch = self.on_both("sample_recent", length)
        assert (batch is not None) == all(len(own) == length for own in newest)
        assert not batch or batch["tag"][..., 0].T.tolist() == newest

    @rule()
    def sample_episodes(self):
        if self.refused("sample_episodes", 3):
            return
        if self.episodic:
            whole = [run for _, run in self.model.finished if self.drawable(run, 0)]
        else:
            pieces = itertools.chain(*map(split_into_episodes, self.model.runs()))
            whole = [piece for piece in pieces if piece[0]["is_first"] and ends(piece[-1])]
        legal = sorted([row["tag"] for row in episode] for episode in whole)
        drawn, every = self.on_both("sample_episodes", 3), self.on_both("get_all_data")
        assert (drawn is not None) == (every is not None) == bool(legal)
        if legal:
            assert all(episode in legal for episode in unpadded(drawn))
            assert sorted(unpadded(every)) == legal

    @precondition(lambda self: self.tag_of)
    @rule(seed=st.integers(0, 999))
    def update(self, seed):
        ids = np.random.default_rng(seed).choice([-1, *self.tag_of], (2, 3))
        values = np.array([self.fresh() for _ in range(6)]).reshape(2, 3, 1)
        self.on_both("update", ids, {"rewards": values})
        if isinstance(self.buffer.sampler, Prioritized):
            self.on_both("update_priorities", ids, values[..., 0] % 7 + 0.5)
        for id_, value in zip(ids.ravel().tolist(), values.ravel(), strict=True):
            self.live().get(self.tag_of.get(id_), {})["rewards"] = value

    @rule(env=st.integers(0, 2))
    def truncate(self, env):
        if self.refused("truncate_episodes"):
            return
        env %= self.n_envs
        self.on_both("truncate_episodes", [env])
        if self.model.open[env] and not ends(self.model.open[env][-1]):
            self.model.open[env][-1].update(truncated=True, actions=0)
        self.model.close(env)
        self.follow_evictions()

    @rule(same_path=st.booleans(), then=st.sampled_from(["go on", "load", "restore"]))
    def save(self, same_path, then):
        path = Path(self.root.name, "snapshot") if same_path else self.folder()
        self.buffer.save(path)
        with load(path, self.folder() if self.storage == "ram" else None) as other:
            assert type(other) is self.cls
            assert_same(other.get_all_rows(), self.buffer.get_all_rows())
        if then == "load" and self.storage in ("ram", "mapped"):
            self.buffer = load(path, self.folder() if self.storage == "mapped" else None)
        elif then == "load":
            self.buffer = self.new_buffer()
            self.buffer.restore(path)
        elif then == "restore":
            self.buffer.add(rows([[-5] * self.n_envs]))
            self.buffer.restore(path)

    @rule()
    def pickle(self):
        self.buffer = pickle.loads(pickle.dumps(self.buffer))

    @precondition(lambda self: self.count % 4 == 3)  # rarely, so that buffers get to fill
    @rule()
    def clear(self):
        self.on_both("clear")
        self.model = self.new_model()

    @invariant()
    def holds_the_models_rows(self):
        live = list(self.live().values())
        assert self.buffer.n_stored == len(live)
        assert self.buffer.n_episodes == sum(map(ends, live))
        for key, values in self.buffer.get_all_rows().items():
            assert values.ravel().tolist() == [row[key] for row in live]
