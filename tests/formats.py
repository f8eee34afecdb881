"""The ways in which users store a tree, each with what it returns without a target."""

import pickle
import tempfile
from pathlib import Path

import orbax.checkpoint as ocp
from flax import serialization


def through_orbax(tree):
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder) / "saved", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(Path(folder) / "saved")


def through_msgpack(tree):
    return serialization.msgpack_restore(serialization.to_bytes(tree))


def through_pickle(tree):
    return pickle.loads(pickle.dumps(tree))


FORMATS = {
    "live": lambda tree: tree,
    "orbax": through_orbax,
    "msgpack": through_msgpack,
    "pickle": through_pickle,
}
