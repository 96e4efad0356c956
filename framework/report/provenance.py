"""What made a run: a line of `provenance.jsonl` for each command that trained it."""

import functools
import json
import platform
import shlex
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from framework.checkpoint.run_folder import PROVENANCE


def record(folder: Path, step: int, arguments: Sequence[str]) -> None:
    line = {
        "step": step,
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": _as_typed(arguments),
        "folder": str(Path.cwd()),
        "git": _git(),
        "platform": platform.platform(),
        "python": platform.python_version(),
        "packages": dict(sorted(_packages().items(), key=str)),
    }
    with (folder / PROVENANCE).open("a") as file:
        file.write(json.dumps(line) + "\n")


def was_trained_by(folder: Path, step: int, arguments: Sequence[str]) -> bool:
    """Whether the run's checkpoint at `step` is the work of a command with these arguments."""
    with suppress(OSError):
        for text in reversed((folder / PROVENANCE).read_bytes().splitlines()):
            with suppress(ValueError, LookupError, TypeError):  # a kill may cut a line short
                if (line := json.loads(text))["step"] < step:
                    return line["command"] == _as_typed(arguments)
    return False


def _as_typed(arguments: Sequence[str]) -> str:
    return shlex.join(["python", "-m", "framework", *arguments])


@functools.cache  # reading them takes a third of a second
def _packages() -> dict[str, str]:
    """The version of each installed package. Backwards, so the copy that Python imports wins."""
    found = [package.metadata for package in distributions()][::-1]
    return {fields["Name"]: fields["Version"] for fields in found if fields}


def _git() -> dict[str, Any] | None:
    """The current folder's commit, and whether tracked files differ from it."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        lines = subprocess.run(command, capture_output=True, check=True, timeout=10).stdout
    except (OSError, subprocess.SubprocessError):  # no git, or no repository
        return None
    commit = lines.partition(b"# branch.oid ")[2].split()[0].decode()
    is_dirty = any(not line.startswith(b"#") for line in lines.splitlines())
    return None if commit == "(initial)" else {"commit": commit, "dirty": is_dirty}
