"""`algo.graphs`: records an agent's tensor work once, and then replays it as one launch."""

import gc
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

log = logging.getLogger(__name__)

Method = TypeVar("Method", bound=Callable[..., Any])
Work = Callable[[], Any]

WARM_UPS = 2  # real calls before a capture, in which optimizers and libraries set themselves up
MOST_GRAPHS = 16  # of one method


def capturable(method: Method) -> Method:
    """Mark a method of an agent whose tensor work `algo.graphs` may record and replay.

    A replay runs none of its Python. Pass what changes as tensors, alone or in dicts, lists and
    tuples. Each value of the other arguments, and each shape, gets a graph of its own.
    """

    @wraps(method)
    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _active is None or _active.agent is not self or _active.is_busy:
            return method(self, *args, **kwargs)
        return _active.call(method, args, kwargs)

    call.is_capturable = True  # type: ignore[attr-defined]
    return cast(Method, call)


def on_host(effect: Work) -> None:
    """Do this now, or, during a capture, before each replay."""
    if _active is not None and _active.effects is not None:
        _active.effects.append(effect)
    else:
        effect()


def is_capturing() -> bool:
    return _active is not None and _active.effects is not None


@contextmanager
def capturing(agent: nn.Module, recorder: "CudaRecorder") -> Iterator[None]:
    """Meanwhile, the agent's tensors may change only in place, as graphs hold their addresses."""
    global _active
    _active = _Graphs(agent, recorder)
    try:
        yield
    finally:
        _active = None


class CudaRecorder:
    """Its graphs share their memory, as they run in turn and their outputs are copied at once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def warm_up(self, work: Work) -> Any:
        """On the stream of the capture, since autograd and cuBLAS keep state for each stream."""
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(self._stream):
            outputs = work()
        torch.cuda.synchronize(self.device)
        return outputs

    def record(self, work: Work) -> tuple[Work, Any]:
        """What replays `work`, and the outputs that it fills. Nothing has been computed yet."""
        gc.collect()
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()  # or the update's memory is held twice
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream), self._recording(graph):
            return graph.replay, work()

    @contextmanager
    def _recording(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        generator = torch.cuda.default_generators[self._stream.device_index]
        before, checks = generator.clone_state(), torch.cuda.get_sync_debug_mode()
        with torch.inference_mode(False):  # the generator makes tensors that all graphs share
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
        with warnings.catch_warnings(action="ignore"):  # that this check misses some cases
            torch.cuda.set_sync_debug_mode("error")  # names a read on the host before it does harm
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(checks)
            try:
                graph.capture_end()
            except RuntimeError:  # torch leaves the generator and the allocator in mid-capture
                generator.graphsafe_set_state(before)
                with suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(self._stream.device_index, self._pool)
                raise


@dataclass
class _Graph:
    inputs: list[Tensor]
    calls: int = 0
    replay: Work | None = None
    outputs: Any = None
    effects: list[Work] = field(default_factory=list)


class _Graphs:
    """Warm-ups are real calls, and give the bits that a replay would, so a resume is exact."""

    def __init__(self, agent: nn.Module, recorder: CudaRecorder) -> None:
        self.agent, self._recorder = agent, recorder
        self.is_busy = False  # a method that another calls is part of that one's graph
        self.effects: list[Work] | None = None  # of the capture that is under way
        self._graphs: dict[Callable[..., Any], dict[Hashable, _Graph]] = {}

    def call(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.is_busy = True
        try:
            return self._call(method, *pytree.tree_flatten((args, kwargs)))
        finally:
            self.is_busy = False

    def _call(self, method: Callable[..., Any], leaves: list[Any], layout: Any) -> Any:
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]

        def run(inputs: list[Tensor]) -> Any:
            each = iter(inputs)
            filled = [next(each) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            args, kwargs = pytree.tree_unflatten(filled, layout)
            return method(self.agent, *args, **kwargs)

        try:
            graph = self._find(method, (layout, *map(_kind, leaves), *self._modes()), tensors)
            if graph.calls == WARM_UPS:
                self._capture(graph, partial(run, graph.inputs))
        except Exception as error:
            self._give_up(method, error)
        if _active is not self:
            return run(tensors)
        graph.calls += 1
        with torch.no_grad():
            for fixed, given in zip(graph.inputs, tensors, strict=True):
                fixed.copy_(given)
        if graph.replay is None:
            return _copies(self._recorder.warm_up(partial(_uncached, run, graph.inputs)))
        for effect in graph.effects:
            effect()
        graph.replay()
        return _copies(graph.outputs)

    def _modes(self) -> tuple[bool, ...]:
        is_mixed = torch.is_autocast_enabled(self._recorder.device.type)
        is_inference = torch.is_inference_mode_enabled()
        return self.agent.training, is_mixed, torch.is_grad_enabled(), is_inference

    def _find(self, method: Callable[..., Any], key: Hashable, tensors: list[Tensor]) -> _Graph:
        graphs = self._graphs.setdefault(method, {})
        if (graph := graphs.get(key)) is None:
            if len(graphs) == MOST_GRAPHS:
                raise ValueError("its arguments keep changing. Pass numbers that vary as tensors.")
            if any(t.requires_grad or t.device != self._recorder.device for t in tensors):
                raise ValueError("its tensors must be on the agent's device, and need no gradient.")
            graph = graphs[key] = _Graph([tensor.clone() for tensor in tensors])
        return graph

    def _capture(self, graph: _Graph, work: Work) -> None:
        self.effects = graph.effects
        gradients = {weight: weight.grad for weight in self.agent.parameters()}
        try:
            graph.replay, graph.outputs = self._recorder.record(partial(_uncached, work))
        except Exception:
            for weight, gradient in gradients.items():
                weight.grad = gradient  # the new ones were never computed
            raise
        finally:
            self.effects = None

    def _give_up(self, method: Callable[..., Any], error: BaseException) -> None:
        global _active
        _active = None
        self._graphs.clear()
        cause = f"{error.__context__ or error}".strip().partition("\n")[0]
        log.warning(
            "'algo.graphs': the run goes on without graphs, as %s cannot be captured: %s",
            method.__qualname__,
            cause,
        )


_active: _Graphs | None = None


def _kind(leaf: Any) -> Hashable:
    return (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf


def _uncached(work: Callable[..., Any], *arguments: Any) -> Any:
    """A graph must make its own low-precision copies of the weights, and keep no backward pass."""
    torch.clear_autocast_cache()
    try:
        return pytree.tree_map_only(Tensor, Tensor.detach, work(*arguments))
    finally:
        torch.clear_autocast_cache()


def _copies(outputs: Any) -> Any:
    return pytree.tree_map_only(Tensor, Tensor.clone, outputs)
