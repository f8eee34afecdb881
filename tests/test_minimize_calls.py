"""Each call of `minimize` answers its own question, from arguments as people write them."""

import dataclasses
import functools
import gc
import threading
import types
import weakref

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.sparse
from support import bowl, slow

import rpropx
from rpropx._minimize.fingerprint import fingerprint

QUICK_COMPILE = True
minimize = functools.partial(rpropx.minimize, optimizer=rpropx.irprop_plus())
TARGET = 1.0
SETTINGS = types.ModuleType("settings")


@dataclasses.dataclass
class Model:
    centre: float
    scale = 1.0

    def __call__(self, x):
        return self.scale * (x - self.centre) ** 2


class Locked:
    def __init__(self):
        self.centre, self.lock = 1.0, threading.Lock()


def to_target(x):
    return (x - TARGET) ** 2


def changes():
    """For each way in which a loss can see a value, the loss and a way to change that value."""
    number, array, table = 1.0, np.ones(3), {"centre": jnp.ones(())}
    model, locked, sparse = Model(1.0), Locked(), scipy.sparse.csr_matrix(np.eye(2))

    def rebind(_):
        nonlocal number
        number = 2.0

    def set_global(patch):
        patch.setitem(globals(), "TARGET", 2.0)

    return {
        "a global": (to_target, set_global),
        "a global of a helper": (lambda x: 2 * to_target(x), set_global),
        "a closure": (lambda x: x - number, rebind),
        "a NumPy array": (lambda x: x - array, lambda _: array.fill(2)),
        "a dict": (lambda x: x - table["centre"], lambda _: table.update(centre=jnp.zeros(()))),
        "a field": (model, lambda patch: patch.setattr(model, "centre", 2.0)),
        "a method": (model.__call__, lambda patch: patch.setattr(model, "centre", 2.0)),
        "a class": (model, lambda patch: patch.setattr(Model, "scale", 2.0)),
        "a partial": (functools.partial(jnp.dot, array), lambda _: array.fill(3)),
        "a module": (lambda x: x - SETTINGS.c, lambda p: p.setattr(SETTINGS, "c", 2, False)),
        "no pickle": (lambda x: x - locked.centre, lambda p: p.setattr(locked, "centre", 2.0)),
        "a sparse matrix": (lambda x: sparse.toarray() @ x, lambda _: sparse.data.fill(2)),
    }


@pytest.mark.parametrize("name", changes())
def test_the_fingerprint_changes_exactly_when_the_loss_does(name, monkeypatch):
    loss, change = changes()[name]
    before = fingerprint(loss)
    assert fingerprint(loss).digest == before.digest
    change(monkeypatch)
    assert fingerprint(loss).digest != before.digest


@slow
def test_no_answer_is_stale(monkeypatch):
    def loss(x, model, matrix):
        return model(x - TARGET * matrix.sum())

    model = Model(1.0)
    for centre, target, entry in [(1.0, 1.0, 1), (2.0, 1.0, 1), (2.0, 5.0, 1), (2.0, 5.0, 3)]:
        model.centre = centre
        monkeypatch.setitem(globals(), "TARGET", target)
        result = minimize(loss, 0.0, args=(model, scipy.sparse.csr_matrix([[entry]])))
        assert result.success
        np.testing.assert_allclose(result.params, centre + target * entry, rtol=1e-5)


def test_a_loss_is_traced_once_and_freed_with_its_function(compilations):
    traces = []

    class Loss(Model):
        def __call__(self, x):
            traces.append(x.dtype)
            return ((x - self.centre) ** 2).sum()

    loss = Loss(jnp.arange(3.0))
    assert minimize(loss, np.zeros(3), optimizer=optax.sgd(0.4)).success
    compilations.clear()
    assert minimize(loss, np.ones(3), optimizer=optax.sgd(0.4), max_steps=500).success
    assert len(traces) == 1 and not compilations

    data, programs = (
        weakref.ref(loss.centre),
        len(jax.extend.backend.get_backend().live_executables()),
    )
    del loss
    gc.collect()
    assert data() is None
    assert len(jax.extend.backend.get_backend().live_executables()) < programs


@slow
def test_fresh_closures_leave_nothing_behind():
    def solve(centre):
        data = jnp.full(3, centre)
        result = minimize(lambda x: ((x - data) ** 2).sum(), jnp.zeros(3))
        np.testing.assert_allclose(result.params, centre, rtol=1e-5)
        del result
        gc.collect()
        return len(jax.extend.backend.get_backend().live_executables()), len(jax.live_arrays())

    _, second, third = (solve(centre) for centre in (1.0, 2.0, 3.0))
    assert third == second


@slow
def test_the_loss_and_the_optimizer_may_close_over_a_batch():
    def solve(centre, rate):
        options = dict(optimizer=optax.sgd(rate), history=True, max_steps=200)
        return minimize(lambda x: (x - centre) ** 2, 0.0, **options)

    centres = jnp.array([1.0, 2.0])
    results = jax.vmap(solve)(centres, jnp.array([0.3, 0.4]))
    assert results.success.all() and results.history.value.shape == (2, 201)
    np.testing.assert_allclose(results.params, centres, rtol=1e-5)


@slow
def test_the_loss_is_compiled_in_one_place():
    text = jax.jit(lambda x: minimize(jax.scipy.special.erf, x).params).lower(1.0).as_text()
    assert text.count("call @value_and_grad") == 1


@slow
def test_the_history_costs_only_the_steps_that_are_taken():
    def run(max_steps):
        return minimize(jnp.sum, np.zeros(2), optimizer=optax.sgd(1.0), history=True, **max_steps)

    short = run(dict(max_steps=2**31 - 2, gtol=1.0))
    assert len(short.history.value) == 1
    long = run(dict(max_steps=5000))  # This is more than the buffer holds.
    np.testing.assert_array_equal(long.history.params[:, 0], -np.arange(5001))


def far_bowl(x):
    return sum(((leaf - 20) ** 2).sum() for leaf in jax.tree.leaves(x))


@pytest.mark.parametrize("x0", [(1.0, 1.0), [1, 1], np.ones(2)], ids=["tuple", "list", "array"])
@pytest.mark.parametrize(
    "bounds",
    [
        [(0, 3), (0.5, 10)],
        ((0, 3), (0.5, 10)),
        [[0, 3], [0.5, 10]],
        np.array([[0, 3], [0.5, 10]]),
    ],
    ids=["tuples", "tuple of tuples", "lists", "table"],
)
def test_two_pairs_get_both_readings(x0, bounds):
    with pytest.raises(
        ValueError, match=r"(?s)\(\[0.*, 0.5\], \[3.*, 10.*\(\[0.*, 3.*\], \[0.5, 10"
    ):
        minimize(far_bowl, x0, bounds=bounds)


@pytest.mark.parametrize(
    ("x0", "bounds", "expected"),
    [
        (np.zeros(2), ([0, 5], [1, 10]), [1, 10]),
        (np.zeros(2), ([0, None], [None, 10]), [20, 10]),
        (np.zeros(2), (np.array([0, 5]), [1, 10]), [1, 10]),
        (np.zeros(2), ((0, 0), (1, 10)), [1, 10]),
        (np.zeros(2), scipy.optimize.Bounds([0, 5], [1, 10]), [1, 10]),
        (np.zeros(2), scipy.optimize.Bounds(0, 1), [1, 1]),
        ((0.0, 0.0), ([0, 5], [1, 10]), [1, 10]),
        ([0.0, 0.0], scipy.optimize.Bounds([0, 5], [1, np.inf]), [1, 20]),
        ({"w": np.zeros(2)}, (0, {"w": [1, 10]}), [1, 10]),
        (np.zeros(1), [(0, 3)], [3]),
        (np.zeros(3), [(0, 3), (None, 2), (30, None)], [3, 2, 30]),
        ([0, 0, 0], np.array([(0, 3), (1, 2), (30, 40)]), [3, 2, 30]),
    ],
)
def test_bounds_as_people_write_them(x0, bounds, expected):
    """An optimizer reads them as `minimize` does, and one long step shows where they are."""
    x0 = jax.tree.map(lambda x: jnp.asarray(x, float), x0)
    optimizer = rpropx.irprop_minus(20.0, bounds=bounds)
    grads = jax.tree.map(lambda x: -jnp.ones_like(x), x0)
    updates, _ = optimizer.update(grads, optimizer.init(x0), x0)
    np.testing.assert_array_equal(np.hstack(jax.tree.leaves(updates)), expected)


@slow
@pytest.mark.parametrize("x0", [np.zeros(3), (0, 0, 0)], ids=["array", "tuple"])
def test_minimize_takes_a_pair_per_parameter(x0):
    result = minimize(far_bowl, x0, bounds=[(0, 3), (None, 2), (30, None)])
    assert result.success and list(result.params) == [3, 2, 30]


@slow
def test_traced_bounds_that_cross():
    results = jax.vmap(lambda lower: minimize(bowl, 0.0, bounds=(lower, 1)))(
        jnp.array([0.5, 2, np.nan])
    )
    assert results.success.tolist() == [True, False, False]
    assert "`bounds`" in jax.tree.map(lambda x: x[1], results).message


@slow
@pytest.mark.parametrize(
    ("optimizer", "bounds"),
    [
        (None, None),
        (optax.adam(0.1), ({"logits": np.array([-np.inf, -9, -9]), "rest": None}, None)),
    ],
    ids=["default", "adam with bounds"],
)
def test_what_cannot_be_trained_stays(optimizer, bounds):
    def loss(p):
        count, is_used, key = p["rest"]
        shares = jax.nn.softmax(p["logits"])
        noise = 1e-30 * jax.random.normal(key)
        return (shares[1] - 0.25) ** 2 + jnp.where(is_used, 1, 9) + 0 * count[0] + noise

    rest = np.array([10**10, 1]), True, jax.random.key(1)
    x0 = {"logits": np.array([-np.inf, 0, 0]), "rest": rest}
    result = minimize(loss, x0, optimizer=optimizer, bounds=bounds)
    count, is_used, key = result.params["rest"]
    assert result.success and result.params["logits"][0] == -np.inf
    np.testing.assert_allclose(jax.nn.softmax(result.params["logits"])[1], 0.25, atol=1e-3)
    assert count[0] == np.float32(1e10) and is_used.dtype == bool and is_used and key == rest[2]


@slow
@pytest.mark.parametrize(
    "optimizer",
    [rpropx.irprop_plus([0.1] * 200), optax.adam(0.5)],
    ids=["irprop_plus", "adam"],
)
def test_a_long_list_is_optimized_as_one_array(optimizer):
    def loss(x):
        assert isinstance(x, list)
        return ((jnp.array(x) - jnp.arange(200) / 100) ** 2).sum()

    options = dict(optimizer=optimizer, bounds=[(None, 1)] * 200)
    first = minimize(loss, [0.0] * 200, max_steps=3, **options)
    result = minimize(loss, first.params, state=first.state, **options)
    assert result.success and len(jax.tree.leaves(result.state.opt_state)) < 10
    assert isinstance(result.params, list) and isinstance(result.grad, list)
    np.testing.assert_allclose(result.params, np.minimum(np.arange(200) / 100, 1), atol=1e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *((dict(x0=empty), "at least one number") for empty in ([], {}, None, np.zeros(0), True)),
        (dict(x0={"a": "1"}), r"`x0\['a'\]` must be a number"),
        (dict(fun=lambda x, n: jnp.ones(n) @ x, args=(np.int64(2),)), r"`args\[0\]`.*`int\(n\)`"),
        (dict(fun=lambda x, n: x[:n].sum(), args=(np.int64(2),)), r"`args\[0\]`.*`int\(n\)`"),
        (dict(fun=lambda x: np.exp(x).sum()), "`jax.numpy` in place of NumPy"),
        (dict(fun=lambda x: (x**2).sum(), x0=[1, 2]), r"`jnp.array\(x0\)`"),
        (dict(fun=jnp.dot, args=(types.SimpleNamespace(to_numpy=None),)), "pandas"),
        (dict(args=(np.array([10**12]),)), r"`args\[0\]`.*32 bits"),
        (dict(bounds=[(0, 1), (3, 2), (0, 1)], x0=np.ones(3)), "lower <= upper"),
        (dict(bounds=(np.array([0, 5]), [1, 4])), "lower <= upper"),
        (dict(bounds=[(0, 1)] * 3), r"has the shapes \(3,\), and they have \(2,\)"),
        (dict(x0={"a": 1, "b": 2}, bounds=({"a": 0}, None)), "all of their keys"),
        (dict(fun=lambda x, a, b: x @ x, args=[1.0, 2.0]), "even a list, counts as one"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        minimize(**{"fun": jnp.sum, "x0": jnp.ones(2), **options})


def test_a_state_of_another_optimizer():
    state = jax.eval_shape(lambda: minimize(bowl, 1.0).state)
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state)
    with pytest.raises(ValueError, match="RpropState that does not fit this `optimizer`"):
        jax.eval_shape(lambda: minimize(bowl, 1.0, optimizer=optax.adam(0.1), state=state))
