"""The manifest file: versioned, checksummed JSON of bounded size and depth."""

import json
from operator import methodcaller
from pathlib import Path
from typing import Any

import xxhash

from sheeprl_buffers.errors import NewerFormatError, SnapshotError
from sheeprl_buffers.snapshot.blocks import read_file, write_file

FILE = "manifest.json"
FORMAT = "sheeprl_buffers"
VERSION = 2
MAX_BYTES = 2**25
MAX_DEPTH = 8


def checksum(manifest: dict[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return xxhash.xxh3_128_hexdigest(_encode(content))


def write_manifest(folder: Path, content: dict[str, Any]) -> None:
    manifest = {"format": FORMAT, "version": VERSION, **content}
    data = _encode({**manifest, "checksum": checksum(manifest)})
    if len(data) > MAX_BYTES:
        raise SnapshotError(f"{folder / FILE} would pass {MAX_BYTES:,} bytes. Save fewer rows.")
    write_file(folder / FILE, data)


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / FILE
    too_deep = SnapshotError(f"{path} is damaged: it nests deeper than {MAX_DEPTH} levels.")
    try:
        manifest = json.loads(read_file(path, MAX_BYTES))
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise SnapshotError(f"{path} is damaged: it is not JSON ({error}).") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise SnapshotError(f"{path} is not the manifest of a buffer snapshot.")
    version = manifest.get("version")
    if isinstance(version, int) and version > VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, newer than the {VERSION} that this release "
            "reads. Upgrade sheeprl-buffers."
        )
    if _too_deep(manifest):
        raise too_deep
    if version not in range(1, VERSION + 1) or manifest.get("checksum") != checksum(manifest):
        raise SnapshotError(f"{path} is damaged: it fails its checksum. Use an earlier snapshot.")
    return manifest


def _encode(content: dict[str, Any]) -> bytes:
    plain = methodcaller("item")  # for options that were given as NumPy numbers
    return json.dumps(content, sort_keys=True, separators=(",", ":"), default=plain).encode()


def _too_deep(manifest: dict[str, Any]) -> bool:
    level: list[Any] = [manifest]
    for _ in range(MAX_DEPTH):
        inner = (item for node in level for item in (node.values() if type(node) is dict else node))
        level = [item for item in inner if isinstance(item, dict | list)]
    return bool(level)
