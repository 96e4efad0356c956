"""The files behind a mapped buffer: one locked folder, reserved up front, removed at the end."""

import gc
import os
import re
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from sheeprl_buffers.aliases import Array, PathLike
from sheeprl_buffers.memmap import COPY_ON_WRITE
from sheeprl_buffers.storage.mapping import map_file, map_side_by_side
from sheeprl_buffers.system import reserve, try_lock

_LOCK = ".sheeprl_buffers.lock"
_OWN_FILE = re.compile(r"(env_\d+/)?[\w .%-]+\.(memmap|h5)")


def file_name(key: str) -> str:
    """A name for a column's file that cannot leave the folder, whatever the key."""
    plain = re.sub(r"[^A-Za-z0-9_ .-]", "-", key)[:100]
    if plain != key or not key:
        plain += "%" + xxhash.xxh3_64_hexdigest(key.encode(errors="surrogatepass"))
    return f"{plain}.memmap"


class ScratchFolder:
    """A folder that one live buffer has claimed; a private temporary one if `path` is None.

    The kernel drops the lock when its holder dies. The lock file lists the files made here, so the
    next buffer can reclaim what a killed process left, and touch nothing else.
    """

    def __init__(self, path: PathLike | None, mode: str) -> None:
        self.mode = mode
        made = path is None or not Path(path).exists()
        self.path = Path(tempfile.mkdtemp(prefix="buffer-") if path is None else path).resolve()
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        if not try_lock(self._lock):
            gc.collect()  # the holder may be a buffer that is already unreachable
            if not try_lock(self._lock):
                os.close(self._lock)
                raise ValueError(
                    f"memmap_dir {self.path} is in use by a live buffer. "
                    "Close that buffer, or give this one a folder of its own."
                )
        self.close: weakref.finalize[Any, Any] = weakref.finalize(
            self, _release, self.path, self._lock, made
        )
        _CLAIMED.add(self)
        self.remove_files()

    def __getstate__(self) -> tuple[Path, str]:
        return self.path, self.mode

    def __setstate__(self, state: tuple[Path, str]) -> None:
        """Another process's copy maps the files, and never owns them."""
        self.path, self.mode = state
        self.close = weakref.finalize(self, int)
        self.close.detach()

    def create(self, names: list[str]) -> None:
        """Start these files afresh. Earlier mappings of the same names keep their own pages."""
        for name in set(names) - set(_listed(self._lock)):
            if (self.path / name).exists():
                raise ValueError(
                    f"{self.path / name} exists, and no buffer of ours made it. "
                    "Remove it, or give this buffer another folder."
                )
        os.write(self._lock, "".join(f"{name}\n" for name in names).encode())
        for name in names:
            (self.path / name).parent.mkdir(exist_ok=True)
            (self.path / name).unlink(missing_ok=True)

    def map(self, names: list[str], n_bytes: int, spacing: int, large_pages: bool) -> Array:
        """Reserve `n_bytes` in each file and map them as one byte array, `spacing` bytes apart."""
        paths, private = [self.path / name for name in names], self.mode in COPY_ON_WRITE
        for path in paths:
            reserve(path, n_bytes)
        if len(paths) > 1:
            return map_side_by_side(paths, n_bytes, private, spacing)
        return map_file(paths[0], n_bytes, private, large_pages)

    def remove_files(self) -> None:
        _remove_listed(self.path, self._lock)


def _listed(lock: int) -> list[str]:
    os.lseek(lock, 0, os.SEEK_SET)
    return os.read(lock, os.fstat(lock).st_size).decode(errors="replace").splitlines()


def _remove_listed(folder: Path, lock: int) -> None:
    for name in _listed(lock):
        if _OWN_FILE.fullmatch(name):
            with suppress(OSError):
                (folder / name).unlink(missing_ok=True)
                if "/" in name:
                    (folder / name).parent.rmdir()
    os.ftruncate(lock, 0)


def _release(folder: Path, lock: int, remove_folder: bool) -> None:
    with suppress(OSError):
        # If the folder was deleted under us, the path may be another buffer's by now.
        if os.path.samestat(os.fstat(lock), (folder / _LOCK).stat()):
            _remove_listed(folder, lock)
            (folder / _LOCK).unlink()
            if remove_folder:
                folder.rmdir()
    os.close(lock)


def _disown_all() -> None:
    """A forked worker must neither delete its parent's files nor keep the lock after it dies."""
    for folder in _CLAIMED:
        if folder.close.detach():
            os.close(folder._lock)


_CLAIMED: weakref.WeakSet[ScratchFolder] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
