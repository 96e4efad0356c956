"""Every class, in RAM and mapped, against Python lists and against a twin that is never saved."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from sheeprl_buffers import EnvIndependentReplayBuffer, EpisodeBuffer, NotEnoughData, blocks, load
from tests.sheeprl_buffers.builders import CLASSES, assert_same, make, rows, windows

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")


def ends(row):
    return row["terminated"] or row["truncated"]


class RingModel:
    def __init__(self, size, n_envs):
        self.size, self.open = size, [[] for _ in range(n_envs)]

    def add(self, env, row):
        self.open[env] = [*self.open[env], row][-self.size :]

    def close(self, env):
        pass

    def runs(self):
        return self.open


class EpisodeModel:
    def __init__(self, size, n_envs, minimum):
        self.size, self.minimum, self.open = size, minimum, [[] for _ in range(n_envs)]
        self.finished, self.too_long = [], set()

    def add(self, env, row):
        self.open[env].append(row)
        if len(self.open[env]) > self.size or env in self.too_long:
            self.open[env] = []
            self.too_long.add(env)
        if ends(row):
            self.close(env)

    def close(self, env):
        if len(self.open[env]) >= self.minimum:
            self.finished.append((env, self.open[env]))
        while sum(len(episode) for _, episode in self.finished) > self.size:
            self.finished.pop(0)
        self.open[env] = []
        self.too_long.discard(env)

    def runs(self):
        ordered = sorted([*self.finished, *enumerate(self.open)], key=lambda pair: pair[0])
        return [episode for _, episode in ordered]


class Machine(RuleBasedStateMachine):
    def __init__(self, cls, mapped):
        super().__init__()
        self.cls, self.mapped, self.episodic = cls, mapped, cls is EpisodeBuffer
        self.root, self.count = tempfile.TemporaryDirectory(), 0
        self.tag_of = {}

    def teardown(self):
        self.root.cleanup()

    def fresh(self):
        self.count += 1
        return self.count

    def folder(self):
        return Path(self.root.name, str(self.fresh()))

    def new_model(self):
        if self.episodic:
            return EpisodeModel(self.size * self.n_envs, self.n_envs, self.minimum)
        return RingModel(self.size, self.n_envs)

    def live(self):
        return {row["tag"]: row for run in self.model.runs() for row in run}

    def on_both(self, method, *arguments, **options):
        """The buffer's answer, which must be the twin's too; None if there is not enough data."""
        try:
            answer = getattr(self.buffer, method)(*arguments, **options)
        except NotEnoughData:
            return None  # the twin is not asked, so a refusal that changes anything shows later
        twins = getattr(self.twin, method)(*arguments, **options)
        assert_same(answer or {}, twins or {})
        if answer and "_ids" in answer:
            pairs = zip(answer["_ids"].ravel().tolist(), answer["tag"].ravel(), strict=True)
            assert all(self.tag_of.setdefault(id_, tag) == tag for id_, tag in pairs)
        return answer

    @initialize(size=st.sampled_from([1, 4, 9, 40]), n_envs=st.integers(1, 3), short=st.booleans())
    def start(self, size, n_envs, short):
        self.size, self.n_envs, self.minimum = size, n_envs, 1 if short else min(size, 3)
        folder = self.folder() if self.mapped else None
        self.buffer = make(self.cls, size, n_envs, folder, self.minimum)
        self.twin = make(self.cls, size, n_envs, None, self.minimum)
        self.model = self.new_model()

    @rule(steps=st.sampled_from([1, 1, 2, 5, 11, 70]), seed=st.integers(0, 999))
    def add(self, steps, seed):
        rng, envs, chosen = np.random.default_rng(seed), range(self.n_envs), ()
        if self.cls in (EnvIndependentReplayBuffer, EpisodeBuffer) and seed % 3 == 1:
            envs = rng.permutation(self.n_envs)[: rng.integers(self.n_envs) + 1].tolist()
            chosen = (envs,)
        tags = [[self.fresh() for _ in envs] for _ in range(steps)]
        data = rows(tags, *(rng.random((3, steps, len(envs))) < rng.choice([0, 0.02, 0.2])))
        self.on_both("add", data, *chosen)
        for step in range(steps):
            for place, env in enumerate(envs):
                self.model.add(env, {key: value[step, place, 0] for key, value in data.items()})

    @rule(n_step=st.integers(1, 3))
    def sample_transitions(self, n_step):
        legal = {}
        for run in self.model.runs():
            for start, row in enumerate(run):
                last, total, taken = row, 0, 0
                for following in run[start + 1 : start + 1 + n_step]:
                    if ends(last) or following["is_first"]:
                        break
                    last, total = following, total + 0.5**taken * following["rewards"]
                    taken += 1
                if taken:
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
        legal = {
            tuple(row["tag"] for row in run[start : start + length])
            for run in self.model.runs()
            for start in range(max(len(run) - length + 1, self.episodic and bool(run)))
        }
        batch = self.on_both("sample_sequences", 3, length, online=online)
        assert (batch is not None) == bool(legal)
        if batch:
            assert set(windows(batch)) <= legal
            assert_same(self.buffer.get(batch["_ids"]), {key: batch[key] for key in rows([0])})

    @rule(length=st.integers(1, 3), following=st.booleans(), online=st.booleans())
    def sample(self, length, following, online):
        length = length if self.buffer.batch_axis == 2 else 1
        runs = [run for _, run in self.model.finished] if self.episodic else self.model.runs()
        legal = {
            tuple(row["tag"] for row in run[start : start + length + following])
            for run in runs
            for start in range(len(run) - length - following + 1)
        }
        batch = self.on_both("sample", 4, following, sequence_length=length, online=online)
        assert (batch is not None) == bool(legal)
        if batch:
            found = batch["tag"].reshape(length, 4)
            if following:
                found = np.vstack([found, batch["next_tag"].reshape(length, 4)[-1]])
            assert set(map(tuple, found.T.tolist())) <= legal

    @precondition(lambda self: self.tag_of)
    @rule(seed=st.integers(0, 999))
    def update(self, seed):
        ids = np.random.default_rng(seed).choice([-1, *self.tag_of], (2, 3))
        values = np.array([self.fresh() for _ in range(6)]).reshape(2, 3, 1)
        self.on_both("update", ids, {"rewards": values})
        for id_, value in zip(ids.ravel().tolist(), values.ravel(), strict=True):
            self.live().get(self.tag_of.get(id_), {})["rewards"] = value

    @rule(env=st.integers(0, 2))
    def truncate(self, env):
        env %= self.n_envs
        self.on_both("truncate_episodes", [env])
        if self.model.open[env] and not ends(self.model.open[env][-1]):
            self.model.open[env][-1].update(truncated=True, actions=0)
        self.model.close(env)

    @rule(same_path=st.booleans(), then=st.sampled_from(["go on", "load", "restore"]))
    def save(self, same_path, then):
        path = Path(self.root.name, "snapshot") if same_path else self.folder()
        self.buffer.save(path)
        with load(path, None if self.mapped else self.folder()) as other:
            assert type(other) is self.cls
            assert_same(other.get_all_rows(), self.buffer.get_all_rows())
        if then == "load":
            self.buffer = load(path, self.folder() if self.mapped else None)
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


@pytest.mark.parametrize("examples", [12, pytest.param(80, marks=pytest.mark.slow)])
@pytest.mark.parametrize("mapped", [False, True], ids=["ram", "mapped"])
@pytest.mark.parametrize("cls", CLASSES)
def test_buffer_behaves_as_lists_do(cls, mapped, examples, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 16)  # so that saves link some blocks and write others
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    options = settings(
        max_examples=examples,
        stateful_step_count=40,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking a failure takes minutes
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Machine(cls, mapped), settings=options)
