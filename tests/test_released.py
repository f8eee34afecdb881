"""The checkpoints that release 0.1.0 wrote open whole, and continue as they did there.

When a layout changes, both checks still apply. When an algorithm changes, its runs cannot take the
released steps, and get checks of their own. Those of `accelerated_rprop` are at the end.
"""

import functools
import itertools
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
from released_runs import RUNS, SETBACKS, STEPS, Training, first_params, flat
from scipy.linalg import block_diag
from support import slow

import rpropx
from rpropx._accelerated.blocks import Blocks
from rpropx._accelerated.limited.preconditioner import first_bases
from rpropx._core.leaves import Layout

QUICK_COMPILE = True
FOLDER = Path(__file__).parent / "data" / "0.1.0"
CHANGELOG = Path(__file__).parents[1] / "CHANGELOG.md"

ACCELERATED = [name for name in RUNS if re.match("accelerated|minimize-default", name)]
MINIBATCH = [name for name in RUNS if name.startswith("minibatch")]
UNCHANGED = [name for name in RUNS if name not in ACCELERATED + MINIBATCH]

# The leaves that decide none of the next few steps, so that only `assert_whole` guards them. The
# keys are patterns for the start of a run's name.
UNREAD = {
    "i?rprop_minus|rprop_plus": "prev_value|due_shrink",
    "irprop_plus-": "due_shrink",
    "irprop_plus_full": "undos|undid",
    "adpbp90a|accumulate": "undid",  # It corrects only the rounding of an undo.
    "minimize": "reach|opt_state",  # The other runs show this for each optimizer's state.
}


def is_unread(name, path):
    return any(re.match(run, name) and re.search(leaf, path) for run, leaf in UNREAD.items())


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
    with np.load(FOLDER / "continuations.npz") as released:
        np.testing.assert_allclose(RUNS[name].paths(checkpoint), released[name], 0, 2e-5)


def corruptions(saved):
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
        trees = [
            treedef.unflatten([*leaves[:i], np.asarray(y, x.dtype), *leaves[i + 1 :]])
            for y in wrong
        ]
        yield path, trees


def fails(check, *args):
    try:
        check(*args)
    except AssertionError:
        return True
    return False


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=slow if name in ACCELERATED[1:] else ()) for name in RUNS]
)
def test_opens_whole(name, files):
    checkpoint = opened(name, files["orbax"][name])
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(checkpoint))
    assert_whole(name, checkpoint, files)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=() if re.match("(?!minimize).*bounded$", n) else slow)
        for n in UNCHANGED
    ],
)
def test_continues(name, files):
    assert_continues(name, opened(name, files["orbax"][name]))


@slow
@pytest.mark.parametrize("name", UNCHANGED)
def test_a_corrupted_leaf_fails_both_checks(name, files):
    saved, missed = files["msgpack"][name], []
    assert_continues(name, opened(name, saved))
    for path, trees in corruptions(saved):
        checkpoints = [opened(name, tree) for tree in trees]
        if not any(fails(assert_whole, name, c, files) for c in checkpoints):
            missed.append(f"{path} opens")
        if not is_unread(name, path) and not any(
            fails(assert_continues, name, c) for c in checkpoints
        ):
            missed.append(f"{path} continues")
    assert missed == []


def test_the_continuations_pass_a_refresh_a_window_and_the_end_of_a_pass(files):
    """The checkpoints were taken shortly before each rare event, by 0.1.0's own schedules."""
    saved = files["pickle"]
    states = {n: x[1] if isinstance(RUNS[n], Training) else x.opt_state for n, x in saved.items()}
    for name, state in states.items():
        if name in ACCELERATED:
            assert 4 < state.next_refresh <= state.evaluations + 1
        if name in MINIBATCH:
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
        bases = jax.eval_shape(functools.partial(first_bases, Blocks(tree)))
        assert [[basis.vectors.shape[1] for basis in of_block] for of_block in bases] == expected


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
def test_the_programs_in_its_docs_run_unchanged(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(path.read_text("utf-8"), path.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("basis", [True, pytest.param(False, marks=slow)])
def test_minibatch_keeps_every_leaf_and_starts_from_its_own_axes(basis, files):
    name, optimizer = MINIBATCH[0], rpropx.minibatch_rprop(basis=basis)
    saved, new = saved_state(name, files), optimizer.init(fresh(name)[0])
    state = rpropx.upgrade(saved, jax.eval_shape(lambda: new))
    chex.assert_trees_all_equal(
        named_leaves(state), named_leaves(new) | named_leaves(saved), strict=True
    )


@slow
@pytest.mark.parametrize("name", MINIBATCH)
def test_minibatch_goes_on_near_its_released_path(name, files):
    """The RMS has another span now, so the steps are alike, and an undo is the same."""
    params, state = opened(name, files["orbax"][name])
    with np.load(FOLDER / "continuations.npz") as released:
        expected = released[name] - flat(params)
    moves = RUNS[name].paths((params, state)) - flat(params)
    assert np.linalg.norm(moves - expected) < 0.15 * np.linalg.norm(expected)
    after_nan = list(SETBACKS).index("NaN")
    np.testing.assert_allclose(moves[after_nan, 0], expected[after_nan, 0], 0, 2e-5)


def test_minibatch_remainders_must_fit_the_parameters(files):
    like = rpropx.minibatch_rprop().init(first_params("small"))
    with pytest.raises(ValueError, match="another dtype"):
        rpropx.upgrade(saved_state(MINIBATCH[0], files), like)


# Version 1 of `AcceleratedState` had only the limited-memory model. Where today's optimizer has
# that one too, it is kept. Otherwise it is written out as a dense one.
SMALL, LARGE = "accelerated_rprop-small-free", "accelerated_rprop-large-free"
# A dense model has no bases to refresh, and no signs to compare in them.
DROPPED_BY_DENSE = r"next_refresh|sketch|preconditioners\.\d+\.gradient"


def saved_state(name, files):
    saved = files["msgpack"][name]
    return saved["1"] if isinstance(RUNS[name], Training) else saved["opt_state"]


def in_order(sequence):
    return [sequence[str(i)] for i in range(len(sequence))]


def joined(blocks, index=...):
    return np.concatenate([np.float64(block[index]).ravel() for block in in_order(blocks)])


def old_basis(basis):
    if basis["partners"] is None:
        return np.float64(basis["vectors"])
    return np.eye(len(basis["vectors"])) - basis["partners"] @ basis["vectors"].T


def old_inverse_hessian(model):
    """The matrix that a saved model stands for, in the units of the parameters and the loss."""
    blocks = []
    for saved in in_order(model["preconditioners"]):
        basis = functools.reduce(np.kron, map(old_basis, in_order(saved["bases"])))
        diagonal = saved["sizes"] / np.sqrt(saved["squares"] + 1e-10)
        blocks.append(basis @ np.diag(diagonal.ravel()) @ basis.T)
    matrix, memory = np.exp(model["log_gain"]) * block_diag(*blocks), model["memory"]
    for i in np.roll(np.arange(len(memory["inverse"])), -memory["slot"]):
        if memory["inverse"][i, i] != 0:
            s, y = joined(memory["steps"], i), joined(memory["differences"], i)
            y *= (s @ y) / np.exp(memory["log_weights"][i])
            conjugating = np.eye(s.size) - np.outer(s, y) / (s @ y)
            matrix = conjugating @ matrix @ conjugating.T + np.outer(s, s) / (s @ y)
    return matrix


def in_blocks(state):
    """The models of `state` that are in use, and its gradient."""
    layout = Layout(state.origins)
    blocks = Blocks(layout.parts)
    return state.models.opened(layout, blocks), blocks.gather(layout.split(state.grads))


def as_in_version_1(limited):
    """The fields that it had, for a model without stacked blocks."""
    preconditioner, memory = limited.preconditioner, limited.memory
    rings = {
        name: list(map(np.stack, zip(*getattr(memory, name)))) for name in ("steps", "differences")
    }
    return {
        name: getattr(limited, name) for name in ("grad_unit", "log_gain", "length", "next_refresh")
    } | {
        "preconditioners": list(map(preconditioner._make, zip(*preconditioner))),
        "memory": memory._replace(**rings),
    }


def assert_keeps_what_was_learned(saved, state):
    model = saved["model"]
    chex.assert_trees_all_equal(state.origins, saved["origins"])
    for field in ("accepted_value", "evaluations", "rejections"):
        assert getattr(state.record, field) == saved[field]
    (limited, _), grads = in_blocks(state)
    np.testing.assert_allclose(flat(grads), model["grad_unit"] * joined(model["gradient"]), 1e-6)
    if limited is not None:
        old = model | {field: saved[field] for field in ("length", "next_refresh")}
        old = {field: leaves for field, leaves in old.items() if field != "gradient"}
        new = named_leaves(as_in_version_1(limited))
        chex.assert_trees_all_equal(new, named_leaves(old), strict=True)
        assert np.all(flat(state.limited.units) == 1) and not state.limited.is_uneven
        return
    factor = np.float64(state.dense.units)[:, None] * np.float64(state.dense.factor)
    expected = old_inverse_hessian(model)
    got = factor @ factor.T / float(state.dense.grad_unit)
    np.testing.assert_allclose(got, expected, 0, 1e-4 * np.abs(expected).max())
    assert state.dense.log_share == 0
    np.testing.assert_allclose(np.min(state.dense.step_sizes), saved["length"], 1e-5)


def stacked(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def abstract_batch(optimizer, params, size):
    return jax.eval_shape(jax.vmap(optimizer.init), stacked([params] * size))


def test_the_old_inverse_hessian_gives_the_saved_trial(files):
    saved = saved_state(SMALL, files)
    step = flat(files["msgpack"][SMALL]["0"]) - flat(saved["origins"])
    newton = -old_inverse_hessian(saved["model"]) @ joined(saved["model"]["gradient"])
    np.testing.assert_allclose(saved["length"] * newton / np.abs(newton).max(), step, 0, 1e-5)


@pytest.mark.parametrize(
    ("name", "settings", "models"),
    [
        (SMALL, {}, {"dense"}),
        (LARGE, {}, {"limited", "dense"}),
        pytest.param("minimize-default", {}, {"dense"}, marks=slow),
        pytest.param(SMALL, {"dense": False}, {"limited"}, marks=slow),
        pytest.param(SMALL, {"memory": 5}, {"limited"}, marks=slow),
        pytest.param(LARGE, {"dense": True}, {"dense"}, marks=slow),
    ],
)
def test_the_migration_keeps_what_was_learned(name, settings, models, files):
    saved, optimizer = saved_state(name, files), rpropx.accelerated_rprop(**settings)
    state = rpropx.upgrade(saved, jax.eval_shape(optimizer.init, saved["origins"]))
    assert {
        model for model in ("limited", "dense") if getattr(in_blocks(state)[0], model)
    } == models
    assert_keeps_what_was_learned(saved, state)


@slow
@pytest.mark.parametrize(("name", "dropped"), [(SMALL, DROPPED_BY_DENSE), (LARGE, "^$")])
def test_a_corrupted_leaf_is_not_what_was_learned(name, dropped, files):
    """All corruptions open as one batch, whose first member is the saved state itself."""
    saved = saved_state(name, files)
    cases = [("", saved), *((path, x) for path, trees in corruptions(saved) for x in trees)]
    like = abstract_batch(rpropx.accelerated_rprop(), saved["origins"], len(cases))
    states = jax.device_get(rpropx.upgrade(stacked([tree for _, tree in cases]), like))
    noticed = {
        path
        for i, (path, _) in enumerate(cases)
        if fails(assert_keeps_what_was_learned, saved, jax.tree.map(lambda x, i=i: x[i], states))
    }
    assert noticed == {path for path in named_leaves(saved) if not re.search(dropped, path)}


@slow
@pytest.mark.parametrize("name", ACCELERATED[:-1])
def test_a_migrated_run_goes_on_ahead_of_a_fresh_one(name, files):
    """The valley is so easy that a fresh state catches up, so the lead is a mean over the run."""
    run, (params, state) = RUNS[name], opened(name, files["msgpack"][name])

    def states_after(state):
        checkpoint = params, state
        for count in range(30):
            checkpoint = run.step(*checkpoint, count, np.float32(SETBACKS["none"]))
            yield checkpoint[1]

    migrated, anew = (list(states_after(x)) for x in (state, run.make().init(params)))
    values, fresh_values = ([x.record.accepted_value for x in xs] for xs in (migrated, anew))
    minimum = fresh_values[-1]
    assert np.mean(values) - minimum < 0.9 * (np.mean(fresh_values) - minimum)
    np.testing.assert_allclose(values[-1], minimum, 1e-5)
    if in_blocks(state)[0].limited is not None:
        assert migrated[STEPS - 1].limited.next_refresh > state.limited.next_refresh


@slow
def test_a_migrated_call_of_minimize_goes_on_to_the_minimum(files):
    run, state = (
        RUNS["minimize-default"],
        opened("minimize-default", files["msgpack"]["minimize-default"]),
    )
    resumed, anew = run.result(200, state=state), run.result(200)
    assert resumed.status == rpropx.Status.CONVERGED
    assert resumed.value < state.opt_state.record.accepted_value
    np.testing.assert_allclose(resumed.value, anew.value, 1e-5)


@slow
def test_the_first_pair_leaves_out_what_the_bounds_held(files):
    name = "accelerated_rprop-large-bounded"
    params, state = opened(name, files["msgpack"][name])
    _, after = RUNS[name].step(params, state, 0, np.float32(SETBACKS["none"]))
    is_held = np.asarray(params["w"] == state.origins["w"])
    differences = after.limited.memory.differences[state.limited.memory.slot]
    assert is_held.any()
    np.testing.assert_array_equal(differences["w"] == 0, is_held)


@pytest.mark.parametrize("settings", [pytest.param({}, marks=slow), {"dense": False}], ids=str)
def test_a_state_saved_before_its_first_step_becomes_a_new_one(settings, files):
    rates = {"b": 0.5, "s": 0.125, "w": 0.25}
    saved = jax.tree.map(np.zeros_like, saved_state(SMALL, files))
    saved |= {"accepted_value": np.finfo("float32").max, "length": np.float32(0.5)}
    saved |= {"next_refresh": np.int32(4)}
    saved["model"]["grad_unit"] = np.float32(1)
    preconditioner = saved["model"]["preconditioners"]["0"]
    preconditioner["sizes"] = np.float32([1] * 2 + [0.25] + [0.5] * 6)
    preconditioner["squares"] = np.full(9, 0.1, "float32")
    preconditioner["bases"]["0"]["vectors"] = np.eye(9, dtype="float32")
    new = rpropx.accelerated_rprop(rates, **settings).init(first_params("small"))
    chex.assert_trees_all_equal(rpropx.upgrade(saved, new), new, strict=True)


@slow
def test_the_migration_stacks_parts_of_one_shape(files):
    """Version 1 kept a block for each. Here the saved matrices are there four times over."""
    saved = saved_state(LARGE, files)
    alone = [name for name, x in sorted(saved["origins"].items()) if x.ndim > 1]
    model, scales = saved["model"], [1, 2, 3, 4]

    def repeated(blocks):
        *matrices, vector = in_order(blocks)
        copies = [jax.tree.map(lambda x, s=s: s * x, block) for s in scales for block in matrices]
        return {str(index): block for index, block in enumerate([*copies, vector])}

    origins = {name: x for name, x in saved["origins"].items() if name not in alone}
    origins |= {f"{s}{name}": saved["origins"][name] for s in scales for name in alone}
    rings = {name: repeated(model["memory"][name]) for name in ("steps", "differences")}
    lists = {name: repeated(model[name]) for name in ("preconditioners", "gradient")}
    many = saved | {
        "origins": origins,
        "model": model | lists | {"memory": model["memory"] | rings},
    }
    optimizer = rpropx.accelerated_rprop(dense=False)
    one, four = (rpropx.upgrade(x, optimizer.init(x["origins"])) for x in (saved, many))

    def trees(state):
        limited = state.limited
        return state.grads, *limited.preconditioner[1:], *limited.memory.steps

    for single, stacked in zip(trees(one), trees(four)):
        for scale, name in itertools.product(scales, alone):
            np.testing.assert_allclose(stacked[f"{scale}{name}"], scale * single[name], 1e-6)
    single, stacked = (in_blocks(x)[0].limited.preconditioner.bases[:-1] for x in (one, four))
    scaled = jax.tree.map(lambda x: np.stack([scale * x for scale in scales]), single)
    chex.assert_trees_all_equal(stacked, scaled)


def test_another_memory_is_an_error_where_the_pairs_are_kept(files):
    saved = saved_state(SMALL, files)
    like = jax.eval_shape(rpropx.accelerated_rprop(memory=3).init, saved["origins"])
    with pytest.raises(ValueError, match=r"`limited\..*another `memory`"):
        rpropx.upgrade(saved, like)
