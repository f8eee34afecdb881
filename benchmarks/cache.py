"""The peers' results on disk, so that a change to rpropx reruns only rpropx.

Nothing here notices a change to a problem or to a peer. After one, delete the files it touches.
"""

import os
from pathlib import Path

import numpy as np


def cached(folder, key, compute):
    """The dict of arrays from `compute()`, kept in `folder/key.npz` if there is a folder."""
    if folder is None:
        return compute()
    path = Path(folder, f"{key}.npz")
    if not path.exists():
        arrays = compute()
        path.parent.mkdir(parents=True, exist_ok=True)
        # The file gets its name only when it is whole, so an interrupted run leaves no bad entry.
        unfinished = path.with_suffix(f".{os.getpid()}.npz")
        np.savez(unfinished, **arrays)
        unfinished.replace(path)
    with np.load(path) as arrays:
        return dict(arrays)
