"""Writes a trained policy as one file that runs without this package: ONNX or `torch.export`.

The names of its inputs and outputs are a public format, which `howto/export-a-policy.md` gives.
"""

import io
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.export import ExportedProgram

from framework.agent import Agent, Tensors
from framework.checkpoint.run_folder import write_whole
from framework.errors import ConfigError, FrameworkError, require
from framework.policy import Policy, load_policy
from framework.spaces.batched import ARRAY_SPACES, action_decoders, observation_encoders
from framework.spaces.observations import MASK, Leaf, is_image, walk
from framework.system.display import table

Step = Callable[[Tensors], Tensors]

_TOLERANCE = 1e-3  # as a share of an output's largest value, or of 1 if that is more
# The `is_first` of each step that is checked. Tracing has two environments.
_IS_FIRST_TO_CHECK = [[1], [0], [1, 1, 1], [0, 0, 0], [0, 1, 0], [0, 0, 0], [0, 0, 0]]


def export_policy(path: str | Path, file: str | Path, *, overrides: Sequence[str] = ()) -> str:
    """Write the policy of a run or checkpoint to a `.onnx` or `.pt2` file, and describe that.

    It acts as `load_policy(path, deterministic=True)` does, which is checked before it is written.
    """
    file = Path(file)
    if file.suffix not in (".onnx", ".pt2"):
        raise ConfigError(f"The name of {file} must end in .onnx, or in .pt2 for torch.export.")
    if is_onnx := file.suffix == ".onnx":
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it as it loads
        for package in ("onnx", "onnxruntime", "onnxscript"):
            require(package, "onnx", "ONNX")
    policy = load_policy(path, deterministic=True, overrides=overrides)
    graph = _PolicyGraph(policy.agent.requires_grad_(False))
    inputs = graph.make_inputs(*_sample_steps(policy, 2, np.random.default_rng(0)), [True, True])
    with _explaining_export_errors(type(policy.agent).__name__):
        outputs, program = graph(inputs), _trace(graph, policy.agent, inputs)
        content, step = _as_onnx(program, inputs, outputs) if is_onnx else _as_pt2(program)
        difference = _compare_with_policy(step, graph, policy)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_whole(file, content)
    except OSError as error:
        raise FrameworkError(f"Cannot write {file}: {error.strerror}.") from None

    lines = [f"Wrote {file}.", "Inputs", _describe(inputs), "Outputs", _describe(outputs)]
    lines.append(f"The largest difference from load_policy was {difference:.2g}.")
    if policy.agent.always_explores:
        lines.append("It takes the most likely action. By default, load_policy samples one.")
    return "\n".join(lines)


class _PolicyGraph(nn.Module):
    """Does what `Policy` does, in tensor operations alone.

    Its `memory`, the recurrent state and the stacked frames, goes in and out with every call.
    """

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.act = agent.act  # not the module, so that weights that only train stay behind
        self.n_frames, preprocess = agent.spaces.frame_stack, agent.spaces.preprocess.for_actor()
        self.initial_state = {
            key: tensor.detach() for key, tensor in agent.initial_state(1).items()
        }

        self.encoders = {
            key: {_name("observation", path): encode for path, encode in encoders.items()}
            for key, encoders in observation_encoders(preprocess).items()
        }
        self.input_leaves: dict[str, Leaf] = {}  # by the name of the input
        self.memory = {f"state/{key}": tensor for key, tensor in self.initial_state.items()}
        for key, (path, space) in preprocess.leaves.items():
            self.input_leaves |= {_name("observation", part[0]): part for part in walk(space, path)}
            if self.n_frames > 1:
                shape = 1, *agent.spaces.observations[key]
                dtype = torch.uint8 if is_image(space) else torch.float32
                self.memory[f"frames/{key}"] = torch.zeros(shape, dtype=dtype)

        self.mask = agent.spaces.action_mask
        parts = self.mask.parts if self.mask else {}
        self.input_leaves |= {_name("observation", part[0]): part for part in parts.items()}
        self.mask_inputs = [_name("observation", path) for path in parts] or [MASK]

        decoders = action_decoders(agent.spaces.action_space)
        self.decoders = {_name("action", path): decode for path, decode in decoders.items()}

    def make_inputs(
        self, observations: list[Any], infos: list[Any], is_first: Sequence[int]
    ) -> Tensors:
        """Batches the observations, and adds zeros for the memory."""
        inputs = {}
        for name, (path, space) in self.input_leaves.items():
            values = [reduce(getitem, path, observation) for observation in observations]
            inputs[name] = torch.tensor(np.array(values, space.dtype))
        if self.mask and not self.mask.parts:
            inputs[MASK] = torch.tensor(np.array([info[self.mask.key] for info in infos]))
        inputs["is_first"] = torch.tensor(is_first, dtype=torch.bool)
        for name, row in self.memory.items():
            inputs[name] = row.new_zeros(len(is_first), *row.shape[1:])
        return inputs

    def forward(self, inputs: Tensors) -> Tensors:
        def restarted(fresh: Tensor, old: Tensor) -> Tensor:
            return torch.where(inputs["is_first"].view(-1, *[1] * (old.ndim - 1)), fresh, old)

        observation, frames = {"is_first": inputs["is_first"][:, None]}, {}
        for key, encoders in self.encoders.items():
            new = torch.cat([encode(inputs[name]) for name, encode in encoders.items()], -1)
            if self.n_frames > 1:
                shifted = torch.cat([inputs[f"frames/{key}"][..., new.shape[-1] :], new], -1)
                new = restarted(torch.cat([new] * self.n_frames, -1), shifted)
                frames[f"next_frames/{key}"] = new
            observation[key] = new
        if self.mask:
            parts = [inputs[name][..., None].flatten(1).bool() for name in self.mask_inputs]
            observation[MASK] = torch.cat(parts, -1)
        state = {
            key: restarted(row, inputs[f"state/{key}"]) for key, row in self.initial_state.items()
        }
        action, state, _ = self.act(observation, state, False)
        actions = {name: decode(action.float()) for name, decode in self.decoders.items()}
        return actions | {f"next_state/{key}": state[key] for key in self.initial_state} | frames


def _name(root: str, path: tuple[Any, ...]) -> str:
    return "/".join(map(str, (root, *path)))


def _trace(graph: _PolicyGraph, agent: Agent, inputs: Tensors) -> ExportedProgram:
    batch = torch.export.Dim("batch")
    shapes = [{name: {0: batch} for name in inputs}]
    try:
        return torch.export.export(graph, (inputs,), dynamic_shapes=shapes)
    except Exception:  # the strict tracer is slower, but `len(tensor)` does not fix its batch size
        graph.add_module("agent", agent)  # it must be able to name every weight
        return torch.export.export(graph, (inputs,), dynamic_shapes=shapes, strict=True)


def _as_pt2(program: ExportedProgram) -> tuple[bytes, Step]:
    torch.export.save(program, content := io.BytesIO())
    return content.getvalue(), torch.export.load(io.BytesIO(content.getvalue())).module()


def _as_onnx(program: ExportedProgram, inputs: Tensors, outputs: Tensors) -> tuple[bytes, Step]:
    import onnxruntime

    converted: Any = torch.onnx.export(
        program, input_names=list(inputs), output_names=list(outputs)
    )
    converted.rename_axes({converted.model.graph.inputs[0].shape[0]: "batch"})
    content = converted.model_proto.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # it would write past `sys.stderr`
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])

    def step(inputs: Tensors) -> Tensors:
        arrays = session.run(list(outputs), {name: x.numpy() for name, x in inputs.items()})
        return dict(zip(outputs, map(torch.tensor, arrays), strict=True))

    return content, step


def _compare_with_policy(step: Step, graph: _PolicyGraph, policy: Policy) -> float:
    """Runs the export beside the policy, and returns the largest difference in their outputs."""
    rng, largest = np.random.default_rng(1), 0.0
    outputs: Tensors = {}
    for is_first in _IS_FIRST_TO_CHECK:
        observations, infos = _sample_steps(policy, len(is_first), rng)
        inputs = graph.make_inputs(observations, infos, is_first)
        if not all(is_first):
            inputs |= {name: outputs[f"next_{name}"] for name in graph.memory}
        outputs, actions = step(inputs), policy.act_batch(observations, is_first, infos)
        assert policy._player is not None
        state = policy._player.state_dict()["state"]
        expected = {f"next_state/{key}": tensor for key, tensor in state.items()}
        for path, _ in walk(policy.action_space):
            expected[_name("action", path)] = torch.tensor(reduce(getitem, path, actions))
        for name, wanted in expected.items():
            difference = (outputs[name].double() - wanted.double()).abs().max().item()
            scale = max(wanted.abs().max().item(), 1) if wanted.is_floating_point() else 0
            if not difference <= _TOLERANCE * scale:
                raise FrameworkError(
                    f"The export's '{name}' is {difference:.2g} away from load_policy's, so "
                    "nothing was written. With explore=False, act() must depend only on its "
                    "arguments and the weights."
                )
            largest = max(largest, difference)
    return largest


def _sample_steps(
    policy: Policy, count: int, rng: np.random.Generator
) -> tuple[list[Any], list[Any]]:
    """Random observations, and their `info`. A mask in either allows some action."""
    mask, categories = policy.agent.spaces.action_mask, policy.agent.spaces.actions.categories
    observations, infos = [], []
    for _ in range(count):
        given, info = {}, {}
        if mask:
            legal = np.concatenate([rng.permutation(n) <= n // 3 for n in categories])
            info[mask.key] = legal
            for path, part in mask.parts.items():
                values, legal = np.split(legal, [math.prod(shape := part.shape or ())])
                given[path] = values.reshape(shape).astype(part.dtype)
        observations.append(_sample_observation(policy, given, rng))
        infos.append(info)
    return observations, infos


def _sample_observation(policy: Policy, given: dict[Any, Any], rng: np.random.Generator) -> Any:
    def sample(space: gym.Space[Any], *path: Any) -> Any:
        if path in given:
            return given[path]
        if isinstance(space, spaces.Dict):
            return {key: sample(item, *path, key) for key, item in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(sample(item, *path, i) for i, item in enumerate(space))
        if is_image(space) and policy.agent.spaces.preprocess.grayscale:
            # No colour: how NumPy rounds a grey that lies halfway depends on the processor.
            shades = rng.integers(256, size=[n if n > 4 else 1 for n in space.shape or ()])
            return np.broadcast_to(shades, space.shape or ())
        if isinstance(space, spaces.Box) and space.dtype != np.uint8:  # its bounds may be vast
            return rng.normal(0, 2, space.shape).clip(space.low, space.high).astype(space.dtype)
        space.seed(int(rng.integers(2**31)))
        return space.sample() if isinstance(space, ARRAY_SPACES) else None

    return sample(policy.observation_space)


@contextmanager
def _explaining_export_errors(agent: str) -> Iterator[None]:
    """Silences torch's exporters, and finds the reason in their errors."""
    level, sink = logging.root.manager.disable, io.StringIO()
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sink), redirect_stderr(sink):
            yield
    except FrameworkError:
        raise
    except Exception as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise FrameworkError(
            f"{agent} cannot be exported: {reason}\nIts act() must be made of tensor operations, "
            "and must not branch on their values or on the batch size."
        ) from error
    finally:
        logging.disable(level)


def _describe(tensors: Tensors) -> str:
    rows = {}
    for name, tensor in tensors.items():
        shape = ", ".join(["batch", *map(str, tensor.shape[1:])])
        rows[name] = f"{str(tensor.dtype).removeprefix('torch.')} [{shape}]"
    return table(rows)
