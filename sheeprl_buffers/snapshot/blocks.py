"""Blocks: immutable files that are named by the checksum of the bytes they stand for."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash
import zstandard

from sheeprl_buffers.aliases import Array
from sheeprl_buffers.errors import SnapshotError
from sheeprl_buffers.system import sync_file

BLOCK_BYTES = 2**21
BLOCK_ROWS = 2**16  # so that a narrow column, too, is rewritten only where it changed
RECHECK_EVERY = 32  # saves, for each block that is only ever linked
NAME = re.compile(r"[0-9a-f]{32}")
_PROBE_BYTES = 2**16
_PARTIAL = "partial.tmp"

Stamps = dict[str, tuple[int, int, int]]  # by the names of blocks


def read_file(path: Path, limit: int) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > limit:
            raise SnapshotError(f"{path} is damaged: it must be a file of at most {limit:,} bytes.")
        return path.read_bytes()
    except OSError as error:
        raise SnapshotError(f"Cannot read {path}: {error.strerror}.") from error


def write_file(path: Path, data: bytes | memoryview) -> None:
    """Replace `path` in one step, by a file whose bytes are on the disk."""
    partial = path.with_name(_PARTIAL)
    try:
        partial.unlink(missing_ok=True)  # it might be a link into another snapshot
        with partial.open("wb") as file:
            file.write(data)
            sync_file(file)
        partial.replace(path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise


def stamp(path: Path) -> tuple[int, int, int]:
    """How a file is known to be untouched."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def read_block(path: Path, n_bytes: int) -> bytes:
    """A block's verified content. A file shorter than its content is a Zstandard frame."""
    data = read_file(path, n_bytes)
    with suppress(zstandard.ZstdError):
        if len(data) < n_bytes and zstandard.frame_content_size(data) == n_bytes:
            data = zstandard.ZstdDecompressor().decompress(data, allow_extra_data=False)
    if len(data) != n_bytes or xxhash.xxh3_128_hexdigest(data) != path.name:
        raise SnapshotError(f"{path} is damaged: it fails its checksum. Use an earlier snapshot.")
    return data


class BlockWriter:
    """Fills a snapshot with blocks, taking what it can from there and by link from `previous`.

    A file is taken unread only if its stamp is `trusted` and it is not its `turn` to be checked.
    """

    def __init__(self, path: Path, previous: Path | None, trusted: Stamps, turn: int) -> None:
        self.stamps: Stamps = {}
        self._folder, self._trusted, self._turn = path / "blocks", trusted, turn
        self._folder.mkdir(parents=True, exist_ok=True)
        self._sources = [each / "blocks" for each in dict.fromkeys([path, previous or path])]
        self._compressor = zstandard.ZstdCompressor(level=3)

    def reuse(self, name: str, n_bytes: int) -> bool:
        """Put a block in place without writing it, and say whether that worked."""
        for source in self._sources:
            if name not in self.stamps:
                # Whatever goes wrong here, writing the block afresh is the remedy.
                with suppress(OSError, SnapshotError):
                    found = stamp(source / name)
                    due = (int(name[:4], 16) + self._turn) % RECHECK_EVERY == 0
                    if due or found != self._trusted.get(name):
                        self._trusted.pop(name, None)
                        read_block(source / name, n_bytes)
                    if source != self._folder:
                        os.link(source / name, self._folder / name)
                    self.stamps[name] = found
        return name in self.stamps

    def write(self, rows: Array) -> str:
        data = rows.reshape(-1).view(np.uint8).data
        name = xxhash.xxh3_128_hexdigest(data)
        if not self.reuse(name, len(data)):
            write_file(self._folder / name, self._encode(data))
            self.stamps[name] = stamp(self._folder / name)
        return name

    def remove_others(self) -> None:
        """Delete the blocks that only an earlier save to this folder needed."""
        with suppress(OSError):
            for path in self._folder.iterdir():
                if NAME.fullmatch(path.name) and path.name not in self.stamps:
                    path.unlink()

    def _encode(self, data: memoryview) -> bytes | memoryview:
        # Trying a piece first spares noise and dense floats the cost of compressing in vain.
        probe = data[max(0, len(data) - _PROBE_BYTES) // 2 :][:_PROBE_BYTES]
        if len(self._compressor.compress(probe)) > 0.85 * len(probe):
            return data
        packed = self._compressor.compress(data)
        return packed if len(packed) < len(data) else data
