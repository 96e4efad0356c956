"""What each kind of buffer should hold, as Python lists of rows."""

import itertools


def ends(row):
    return row["terminated"] or row["truncated"]


def linked(row, following):
    return not ends(row) and not following["is_first"]


def split_into_episodes(run):
    edges = [at for at in range(len(run)) if not at or not linked(run[at - 1], run[at])]
    return [run[start:stop] for start, stop in itertools.pairwise([*edges, len(run)])]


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
        self.evict()
        self.open[env] = []
        self.too_long.discard(env)

    def evict(self):
        while sum(len(episode) for _, episode in self.finished) > self.size:
            self.finished.pop(0)

    def runs(self):
        ordered = sorted([*self.finished, *enumerate(self.open)], key=lambda pair: pair[0])
        return [episode for _, episode in ordered]


class RandomRowsModel(RingModel):
    """It cannot know which rows go, so `keep` is told, and checks that the choice was allowed."""

    def add(self, env, row):
        self.open[env].append(row)

    def keep(self, alive):
        for env, run in enumerate(self.open):
            self.open[env] = [row for row in run if row["tag"] in alive]
            assert len(self.open[env]) == min(len(run), self.size)
            assert self.open[env][-1:] == run[-1:]

    def runs(self):
        return [[row] for run in self.open for row in run]


class RandomEpisodesModel(EpisodeModel):
    def evict(self):
        pass

    def keep(self, alive):
        before = self.finished
        self.finished = [pair for pair in before if pair[1][0]["tag"] in alive]
        gone = [len(episode) for _, episode in before if episode[0]["tag"] not in alive]
        room = self.size - sum(len(episode) for _, episode in self.finished)
        assert 0 <= room < max(gone, default=self.size + 1)
        assert self.finished[-1:] == before[-1:]
