"""The library on a system that has none of the POSIX calls."""

import subprocess
import sys

from tests.sheeprl_buffers.builders import ROOT

WITHOUT_POSIX = """
import ctypes, mmap, os, pickle, sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

sys.modules.update(fcntl=None, resource=None)
ctypes.CDLL = Mock(side_effect=TypeError("no libc"))
os.link = Mock(side_effect=OSError("no hard links"))
for name in "posix_fallocate register_at_fork fork memfd_create pread pwrite O_DIRECTORY".split():
    vars(os).pop(name, None)
for name in dir(mmap):
    if name.startswith(("MADV_", "MAP_", "PROT_")):
        delattr(mmap, name)


def open_no_folder(path, *arguments, open=os.open):
    if Path(path).is_dir():
        raise PermissionError(path)
    return open(path, *arguments)


os.open = open_no_folder

from sheeprl_buffers import MemmapArray, Prioritized, ReplayBuffer, load, verify
from tests.sheeprl_buffers.builders import CLASSES, FIELDS, assert_same, make, streams, tags
"""

FLOWS = """
root = Path(sys.argv[1])
for cls in CLASSES:
    for folder in (None, root / "live"):
        with make(cls, 200, 2, folder, sampler=Prioritized()) as buffer:
            for start in (0, 50):  # the second makes an EpisodeBuffer's files grow
                buffer.add(streams(50, 2, start) | {"rgb": np.ones((50, 2, 5000), np.uint8)})
                buffer.save(root / str(start))
            verify(root / "50")
            copies = [load(root / "50", root / "loaded"), pickle.loads(pickle.dumps(buffer))]
            expected = buffer.sample_sequences(8, 4)
            for copy in copies:
                with copy:
                    assert_same(copy.sample_sequences(8, 4), expected)
            buffer.restore(root / "0")
            assert tags(buffer) == [*range(50), *range(1000, 1050)]
        assert not (root / "live").exists()

assert MemmapArray.from_array(np.arange(3)).tolist() == [0, 1, 2]
with pytest.raises(ValueError, match="shared=True needs POSIX"):
    ReplayBuffer(4, fields=FIELDS, shared=True)
"""


def test_adding_sampling_and_saving_need_no_posix_call(tmp_path):
    command = [sys.executable, "-c", WITHOUT_POSIX + FLOWS, tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
