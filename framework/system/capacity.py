"""How much memory and disk are free, and how much disk a folder takes."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import psutil
from rich.filesize import decimal

from framework.errors import FrameworkError
from sheeprl_buffers.system import free_bytes

CONTROL_GROUPS = Path("/sys/fs/cgroup")
SHARED_MEMORY = Path("/dev/shm")


def free_memory() -> int:
    """What the system has, or less if a container or a job scheduler sets a limit."""
    free = int(psutil.virtual_memory().available)
    try:
        group = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    except OSError:
        return free
    folder = CONTROL_GROUPS / group
    for limit in (path / "memory.max" for path in (folder, *folder.parents)):
        if limit.is_file() and (text := limit.read_text().strip()).isdigit():
            used = psutil.Process().memory_info()
            free = min(free, int(text) - (used.rss - used.shared))  # mapped pages give way
    return max(free, 0)


def free_disk(path: Path) -> int:
    return free_bytes(nearest_existing(path))


def require_shared_memory(size: int, use: str) -> None:
    """Without room, writing to shared memory would kill the process with SIGBUS."""
    if SHARED_MEMORY.is_dir() and size > shutil.disk_usage(SHARED_MEMORY).free:
        raise FrameworkError(
            f"{use} through {SHARED_MEMORY}, which has no room for {decimal(size)}. In Docker, "
            "raise --shm-size."
        )


def disk_use(path: Path) -> int:
    """A block that several checkpoints link to counts once. A live run may delete any file."""
    sizes = {}
    for folder, _, names in os.walk(path):
        for name in names:
            with suppress(FileNotFoundError):
                status = Path(folder, name).lstat()
                sizes[status.st_dev, status.st_ino] = status.st_size
    return sum(sizes.values())


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if each.exists())
