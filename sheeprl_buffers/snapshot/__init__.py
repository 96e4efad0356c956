"""Making a buffer last: snapshots of immutable blocks (docs/snapshot-format.md).

It works on a `Core`, and may import whatever `core` does.
"""

from sheeprl_buffers.snapshot.pending import PendingSave
from sheeprl_buffers.snapshot.reading import SaveRecord, Snapshot
from sheeprl_buffers.snapshot.relayout import Share
from sheeprl_buffers.snapshot.saver import Saver, open_snapshots

History = SaveRecord  # the name in the first release's pickles

__all__ = ["PendingSave", "Saver", "Share", "Snapshot", "open_snapshots"]
