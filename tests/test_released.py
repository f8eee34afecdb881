"""The checkpoints that release 0.1.0 wrote open whole, and continue as they did there.

When a layout changes, both checks still apply. When an algorithm changes, give its runs another
check in `CONTINUATIONS`, and list in `DROPPED` the leaves that it has no more use for.
"""

import functools
import re
import shutil
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from released_runs import RUNS, Training
from support import slow

import rpropx

QUICK_COMPILE = True
FOLDER = Path(__file__).parent / "data" / "0.1.0"
CHANGELOG = Path(__file__).parents[1] / "CHANGELOG.md"


def takes_the_released_steps(name, checkpoint, tolerance=2e-5):
    with np.load(FOLDER / "continuations.npz") as released:
        np.testing.assert_allclose(RUNS[name].paths(checkpoint), released[name], 0, tolerance)


# The keys of these tables are patterns for the start of a run's name.
CONTINUATIONS = {
    # A basis refresh amplifies a change in the last bit to about 3e-4.
    "accelerated|minimize-default": functools.partial(takes_the_released_steps, tolerance=3e-3),
    "": takes_the_released_steps,
}
# The saved leaves that `upgrade` leaves out on purpose.
DROPPED = {}
# The leaves that decide none of the next few steps, so that only `assert_whole` guards them.
UNREAD = {
    "i?rprop_minus|rprop_plus": "prev_value|due_shrink",
    "irprop_plus-": "due_shrink",
    "irprop_plus_full": "undos|undid",
    "adpbp90a|accumulate": "undid",  # It corrects only the rounding of an undo.
    "minimize": "reach|opt_state",  # The other runs show this for each optimizer's state.
}


def entries(table, name):
    return [entry for pattern, entry in table.items() if re.match(pattern, name)]


def is_listed(table, name, path):
    return any(re.search(pattern, path) for pattern in entries(table, name))


def named_leaves(tree):
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def load_old(path):
    """The changelog's own step for old pickles."""
    section = CHANGELOG.read_text("utf-8").split("### Pickles from 0.1.0")[1]
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", section, re.S)[1], namespace)
    return namespace["load_old"](path)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """For each format, the checkpoint of each run."""
    folder = tmp_path_factory.mktemp("orbax")
    shutil.unpack_archive(FOLDER / "runs.orbax.zip", folder)
    with ocp.StandardCheckpointer() as checkpointer:
        return {
            "orbax": checkpointer.restore(folder),
            "msgpack": serialization.msgpack_restore((FOLDER / "runs.msgpack").read_bytes()),
            "pickle": load_old(FOLDER / "runs.pickle"),
        }


@functools.cache
def fresh(name):
    return RUNS[name].fresh()


def opened(name, saved):
    return rpropx.upgrade(saved, fresh(name))


def assert_whole(name, checkpoint, files):
    """`checkpoint` is what every format opens to, and has each saved leaf unless it is migrated."""
    for saved in files.values():
        chex.assert_trees_all_equal(checkpoint, opened(name, saved[name]), strict=True)
    leaves = named_leaves(checkpoint)
    if not any(path.endswith("version") for path in leaves):
        chex.assert_trees_all_equal(leaves, named_leaves(files["msgpack"][name]), strict=True)


def assert_continues(name, checkpoint):
    entries(CONTINUATIONS, name)[0](name, checkpoint)


def corruptions(name, saved):
    """For each leaf, its path and a few checkpoints in which only that leaf is wrong."""
    leaves, treedef = jax.tree.flatten(saved)
    for i, (path, x) in enumerate(named_leaves(saved).items()):
        if x.dtype == bool:
            wrong = [~x]
        elif x.dtype.kind == "i":
            wrong = [x + 1, x + 20]
        else:  # Some leaves count only by their sign, or by being above or below another.
            y = np.clip(x, -1e30, 1e30)
            wrong = [y / 2 + 0.25, -y - 1, 4 * y + 1]
        trees = (
            treedef.unflatten([*leaves[:i], np.asarray(y, x.dtype), *leaves[i + 1 :]])
            for y in wrong
        )
        if not is_listed(DROPPED, name, path):
            yield path, [opened(name, tree) for tree in trees]


def fails(check, *args):
    try:
        check(*args)
    except AssertionError:
        return True
    return False


@pytest.mark.parametrize("name", RUNS)
def test_opens_whole(name, files):
    checkpoint = opened(name, files["orbax"][name])
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(checkpoint))
    assert_whole(name, checkpoint, files)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name.endswith("bounded") else slow) for name in RUNS]
)
def test_continues(name, files):
    assert_continues(name, opened(name, files["orbax"][name]))


@slow
@pytest.mark.parametrize("name", RUNS)
def test_a_corrupted_leaf_fails_both_checks(name, files):
    saved, missed = files["msgpack"][name], []
    assert_continues(name, opened(name, saved))
    for path, checkpoints in corruptions(name, saved):
        if not any(fails(assert_whole, name, c, files) for c in checkpoints):
            missed.append(f"{path} opens")
        if not is_listed(UNREAD, name, path) and not any(
            fails(assert_continues, name, c) for c in checkpoints
        ):
            missed.append(f"{path} continues")
    assert missed == []


def test_the_continuations_pass_a_refresh_a_window_and_the_end_of_a_pass(files):
    """The checkpoints were taken shortly before each rare event, by 0.1.0's own schedules."""
    saved = files["pickle"]
    states = {n: x[1] if isinstance(RUNS[n], Training) else x.opt_state for n, x in saved.items()}
    for name, state in states.items():
        if re.match("accelerated|minimize-default", name):
            assert 4 < state.next_refresh <= state.evaluations + 1
        if name.startswith("minibatch"):
            assert state.window_start > 0
            assert state.steps + 1 - state.window_start >= 70 + 0.03 * (state.steps + 1)
    assert states["accumulate"].chunk == 2
    [basis, _] = states["accelerated_rprop-large-free"].model.preconditioners[1].bases
    assert basis.partners.any()  # The long axis has learned its partial basis.


def test_large_trees_get_the_bases_that_their_checkpoints_have():
    """A checkpoint of this size is too large to keep, so only its shapes are."""
    shapes = [(300, 70), (3, 3, 64, 64), (5000, 8), (2000,), (100,), ()]
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    for tree, expected in [
        (params, [[13, 16], [3, 3, 16, 16], [1, 8], [2], [16]]),
        (params[3:], [[8], [16]]),
    ]:
        model = jax.eval_shape(rpropx.accelerated_rprop().init, tree).model
        assert [[b.vectors.shape[1] for b in p.bases] for p in model.preconditioners] == expected


@pytest.mark.parametrize("name", ["minimize-default", "minimize-bounded"])
def test_a_run_keeps_its_points(name, files):
    saved = files["msgpack"][name]
    state = opened(name, saved)
    for field in ("current", "best", "reach"):
        chex.assert_trees_all_equal(getattr(state, field), saved[field])


def test_a_pickled_result_opens(files):
    result, name = load_old(FOLDER / "result.pickle"), "minimize-bounded"
    assert result.status == rpropx.Status.STEP_LIMIT
    assert result.value == jnp.min(result.history.value)
    assert_whole(name, opened(name, result.state), files)


@slow
@pytest.mark.parametrize("path", sorted(FOLDER.glob("programs/*.py")), ids=lambda p: p.stem)
def test_the_programs_in_its_docs_run_unchanged(path, tmp_path, monkeypatch, configure):
    configure(jax_disable_most_optimizations=False)
    monkeypatch.chdir(tmp_path)
    exec(compile(path.read_text("utf-8"), path.name, "exec"), {"__name__": "__main__"})
