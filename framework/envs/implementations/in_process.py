"""Environments that step one after another in this process: `env.sync_env=True`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from framework.config.schema import Config
from framework.envs.implementations.stream_batch import (
    Results,
    StreamBatch,
    make_guards,
    make_stream,
)
from framework.envs.stream import Stream
from framework.envs.watchdog import HangGuard, close_guarded


class InProcessEnvs(StreamBatch):
    """`Envs` whose streams are objects of this process. One that hangs is interrupted."""

    def __init__(
        self, config: Config, indices: Sequence[int], rank: int, guards: Sequence[HangGuard]
    ) -> None:
        super().__init__(indices, guards or make_guards(config, indices, rank, remote=False))
        self._streams: list[Stream] = []
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for index, guard in zip(indices, self._guards, strict=True):
                stream = guard.call(make_stream, config, index, rank, guard, timed=False)
                self._streams.append(stream)
            on_failure.pop_all()

    def close(self) -> None:
        streams, self._streams = self._streams, []
        for i in reversed(range(len(streams))):
            if not close_guarded(self._guards[i].name, streams[i].close):
                break  # the others would most likely keep us waiting too

    def _call_streams(
        self, method: Callable[..., Any], results: Results, arguments: Any = None
    ) -> None:
        streams = self._streams
        if arguments is None:
            HangGuard.call_each(self._guards, lambda i: method(streams[i]), results)
        else:
            HangGuard.call_each(self._guards, lambda i: method(streams[i], arguments[i]), results)
