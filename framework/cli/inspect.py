"""Describes a run, a checkpoint or a snapshot, without loading its rows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.filesize import decimal

import sheeprl_buffers
from framework.checkpoint import run_folder
from framework.checkpoint.checkpoint_folder import (
    Checkpoint,
    is_checkpoint,
    list_checkpoints,
    newest_whole,
    nothing_saved,
)
from framework.config.nested import flatten
from framework.config.options import InspectOptions
from framework.data.loading import is_snapshot
from framework.errors import CheckpointError
from framework.system import capacity, display

Report = dict[str, Any]

_CONFIG_KEYS = {
    "experiment": "choices.exp",
    "algorithm": "algo._target_",
    "environment": "env.id",
    "seed": "seed",
    "total_steps": "algo.total_steps",
}


def inspect(path: Path, options: InspectOptions) -> tuple[str, bool]:
    """The description, and whether all that was read is whole."""
    is_one = is_snapshot(path) or is_checkpoint(path)
    saved = [path] if is_one else list_checkpoints(path / run_folder.CHECKPOINTS)
    saved = saved or list_checkpoints(path)
    is_run = not is_one and path.is_dir() and run_folder.holds_a_run(path)
    if not (saved or is_run):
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
            report |= _checkpoint(found)
            damage = list(_damage(saved[saved.index(found.path) + 1 :]))
        else:
            report |= _config(run_folder.read_config(path))
    except (CheckpointError, sheeprl_buffers.SnapshotError) as error:
        damage = [str(error)]
    if options.verify:
        damage = list(_damage([*saved, *list_checkpoints(path / "best")])) or damage
    report |= {"verified": options.verify and not damage, "damage": damage}
    return json.dumps(report, default=str) if options.json else _text(report), not damage


def _checkpoint(checkpoint: Checkpoint) -> Report:
    state = checkpoint.state()
    report: Report = {"step": checkpoint.step} | _config(checkpoint.info.get("config", {}))
    if "learner" in state:
        report["updates"] = state["learner"]["updates"]
    report["exact_resume"], report["reason"] = _outlook(checkpoint, state)
    return report | {"buffers": [sheeprl_buffers.describe(each) for each in checkpoint.buffers]}


def _config(config: dict[str, Any]) -> Report:
    flat = flatten(config)
    return {name: flat[key] for name, key in _CONFIG_KEYS.items() if key in flat}


def _outlook(checkpoint: Checkpoint, state: dict[str, Any]) -> tuple[str, str]:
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


def _damage(paths: list[Path]) -> Iterator[str]:
    for path in paths:
        try:
            sheeprl_buffers.verify(path) if is_snapshot(path) else Checkpoint(path)
        except (CheckpointError, sheeprl_buffers.SnapshotError) as error:
            yield str(error)


def _text(report: Report) -> str:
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
