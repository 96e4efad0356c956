"""What runs in a worker process: its environments, one after another."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack

from framework.config.schema import Config
from framework.distributed.processes import Channel
from framework.envs.implementations.shared_observations import SharedObservations
from framework.envs.implementations.stream_batch import make_stream
from framework.envs.stream import Stream
from framework.envs.watchdog import HangGuard


def serve_streams(
    channel: Channel,
    config: Config,
    rank: int,
    indices: Mapping[int, int],
    guards: Mapping[int, HangGuard],
    observations: SharedObservations,
) -> None:
    """Build the streams, then answer each request with a list of results until the parent hangs up.

    A request has a method of `Stream`, the positions of the streams to call it on, and either an
    argument for each or None. `indices` and `guards` are by position too.
    """
    streams: dict[int, Stream] = {}
    with ExitStack() as on_exit:
        on_exit.callback(_close, streams)
        for i in _in_turn(guards, indices, timed=False):
            streams[i] = make_stream(config, indices[i], rank, guards[i])
        guards[i].end()  # the parent may have other work to do before it listens
        channel.send([])
        for method, positions, arguments in iter(channel.receive, None):
            results = [
                method(streams[i]) if arguments is None else method(streams[i], arguments[n])
                for n, i in enumerate(_in_turn(guards, positions, timed=True))
            ]
            if method is Stream.step:
                observations.write(positions, [row.observation for row in results])
                results = [row[1:] for row in results]
            channel.send(results)
        for i in _in_turn(guards, reversed(list(streams)), timed=False):
            streams.pop(i).close()


def _close(streams: Mapping[int, Stream]) -> None:
    """After a failure. The guards stay as they are, since they show which environment failed."""
    for stream in streams.values():
        stream.close()


def _in_turn(
    guards: Mapping[int, HangGuard], positions: Iterable[int], timed: bool
) -> Iterator[int]:
    """Yield each position while its guard runs. The last runs on until the parent has its answer.

    So a busy worker is watched at every moment, and the parent can tell which stream it is at.
    """
    previous = None
    for i in positions:
        guards[i].begin(timed)
        if previous:
            previous.end()
        previous = guards[i]
        yield i
