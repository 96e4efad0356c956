"""The `inspect` command: describes a run, a checkpoint or a snapshot, without loading its rows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framework.cli.console import explaining_read_errors, messages_on_stderr
from framework.config import sheeprl
from framework.config.nested import flatten
from framework.config.options import InspectOptions, only_path, read_options
from framework.errors import CheckpointError

if TYPE_CHECKING:
    from framework.checkpoint.checkpoint_folder import Checkpoint

HELP = "Inspect   python -m framework inspect PATH verify=True json=True"

Report = dict[str, Any]

_CONFIG_KEYS = {
    "experiment": "choices.exp",
    "algorithm": "algo._target_",
    "environment": "env.id",
    "seed": "seed",
    "total_steps": "algo.total_steps",
}


def run(arguments: list[str]) -> int:
    options, paths, _ = read_options(InspectOptions, arguments)
    with messages_on_stderr(), explaining_read_errors():
        report = _inspect(only_path(paths), options.verify)
    print(json.dumps(report, default=str) if options.json else _as_text(report))
    return 1 if report["damage"] else 0


def _inspect(path: Path, verify: bool) -> Report:
    """Describes what is at `path`. With `verify`, it also checks every checksum."""
    import sheeprl_buffers
    from framework.checkpoint import run_folder
    from framework.checkpoint.checkpoint_folder import (
        is_checkpoint,
        list_checkpoints,
        newest_whole,
        nothing_saved,
    )
    from framework.data.loading import is_snapshot
    from framework.system import capacity

    is_single = is_snapshot(path) or is_checkpoint(path)
    saved = [path] if is_single else list_checkpoints(path / run_folder.CHECKPOINTS)
    saved = saved or list_checkpoints(path)
    is_run = not is_single and path.is_dir() and run_folder.holds_a_run(path)
    if not saved and (not is_run or sheeprl.explain_checkpoint(path)):
        raise nothing_saved(path)
    kind = "run" if is_run else "snapshot" if is_snapshot(path) else "checkpoint"
    report: Report = {"kind": kind, "path": str(path), "bytes": capacity.disk_use(path)}
    if kind == "run":
        lines = run_folder.read_metrics(path)
        report["logged_step"] = lines[-1]["step"] if lines else 0
        report["checkpoints"] = [each.name for each in saved]

    damage = []
    try:
        if kind == "snapshot":
            report["buffers"] = [sheeprl_buffers.describe(path)]
        elif saved:
            found = newest_whole(saved, with_buffers=False)
            report |= _describe_checkpoint(found)
            report["buffers"] = [sheeprl_buffers.describe(each) for each in found.buffers]
            damage = list(_find_damage(saved[saved.index(found.path) + 1 :]))
        else:
            report |= _describe_config(run_folder.read_config(path))
    except (CheckpointError, sheeprl_buffers.SnapshotError) as error:
        damage = [str(error)]
    if verify:
        damage = list(_find_damage([*saved, *list_checkpoints(path / "best")])) or damage
    return report | {"verified": verify and not damage, "damage": damage}


def _describe_checkpoint(checkpoint: "Checkpoint") -> Report:
    state = checkpoint.state()
    report: Report = {"step": checkpoint.step} | _describe_config(checkpoint.info.get("config", {}))
    if "learner" in state:
        report["updates"] = state["learner"]["updates"]
    report["exact_resume"], report["reason"] = _would_resume_exactly(checkpoint, state)
    return report


def _describe_config(config: dict[str, Any]) -> Report:
    flat = flatten(config)
    return {name: flat[key] for name, key in _CONFIG_KEYS.items() if key in flat}


def _would_resume_exactly(checkpoint: "Checkpoint", state: dict[str, Any]) -> tuple[str, str]:
    """Whether a resume with the same settings would be exact, and why."""
    if "config" not in checkpoint.info:
        return "unknown", "another script wrote it, and only that can tell"
    if "learner" not in state:
        return "no", "it holds a policy only, for checkpoint.init_from"
    if not checkpoint.buffers:
        return "no", "the buffer was not saved"
    if checkpoint.config()["actors"]["count"]:
        return "no", "actors run at their own pace"
    methods = {env.get("method") for rank in state["ranks"] for env in rank["feed"].get("envs", [])}
    if "none" in methods:
        return (
            "no",
            "an open episode cannot be replayed, as when it passes checkpoint.replay_limit",
        )
    if "replay" in methods:
        return "likely", "the environments must repeat their open episodes, which the resume checks"
    return "yes", "all state is saved"


def _find_damage(paths: list[Path]) -> Iterator[str]:
    """Yields a message for each checkpoint or snapshot that fails its checksums."""
    import sheeprl_buffers
    from framework.checkpoint.checkpoint_folder import Checkpoint
    from framework.data.loading import is_snapshot

    for path in paths:
        try:
            sheeprl_buffers.verify(path) if is_snapshot(path) else Checkpoint(path)
        except (CheckpointError, sheeprl_buffers.SnapshotError) as error:
            yield str(error)


def _as_text(report: Report) -> str:
    from rich.filesize import decimal

    from framework.system import display

    rows = {report["kind"].capitalize(): report["path"], "On disk": decimal(report["bytes"])}
    for key in (*_CONFIG_KEYS, "logged_step"):
        rows[key.replace("_", " ").capitalize()] = report.get(key)
    if "checkpoints" in report:
        rows["Checkpoints"] = ", ".join(report["checkpoints"]) or "none yet"
    rows |= {"Step": report.get("step"), "Updates": report.get("updates")}
    if "reason" in report:
        rows["Exact resume"] = f"{report['exact_resume']}: {report['reason']}"
    for rank, buffer in enumerate(buffers := report.get("buffers", [])):
        rows["Buffer" + f" {rank}" * (len(buffers) > 1)] = (
            "{class}, {rows:,} of {capacity:,} rows, {episodes:,} ended episodes, "
            "{n_envs} environment(s)"
        ).format(**buffer)
    for key, column in buffers[0]["columns"].items() if buffers else ():
        rows[f"  {key}"] = f"{column['dtype']} {column['shape']}"
    rows["Checksums"] = "all match" if report["verified"] else None
    rows["Damaged"] = "\n".join(report["damage"]) or None
    return display.table({name: value for name, value in rows.items() if value is not None})
