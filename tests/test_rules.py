"""The classic rules, step by step."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import ADPBPS, ELEMENTWISE, RPROPS, each, feed, rosenbrock, slow, stepper

import rpropx

TRACES = json.loads((Path(__file__).parent / "data" / "traces.json").read_text())
nan, inf = np.nan, np.inf


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case["name"], marks=slow if "quadratic" in case["name"] else ())
        for case in TRACES
    ],
)
def test_replays_trace(case, x64):
    optimizer = getattr(rpropx, case["optimizer"])(**case["kwargs"])
    x = np.array(case["x"])
    _, path, _ = feed(optimizer, x[0], case["grad"], case["value"])
    np.testing.assert_allclose(path, x[1:], rtol=1e-8, atol=1e-9)


@functools.partial(jax.jit, static_argnames="name")
def updates_of_two_leaves(name, grads, values):
    return feed(getattr(rpropx, name)(0.1), (0.0, 0.0), (grads, grads), values)[0]


@pytest.mark.parametrize(
    ("name", "grads", "values", "expected"),
    [
        ("irprop_minus", [1, 1, 1, -1, -1], None, [-0.1, -0.12, -0.144, 0, 0.072]),
        ("irprop_minus", [0, 0, 1], None, [0, 0, -0.1]),
        ("irprop_minus", [1, 0, 1], None, [-0.1, 0, -0.1]),
        ("rprop_minus", [1, -1, -1], None, [-0.1, 0.05, 0.06]),
        ("rprop_plus", [1, -1, -1], None, [-0.1, 0.1, 0.05]),
        ("irprop_plus", [1, 1, -1], [5, 1, 2], [-0.1, -0.12, 0.12]),
        ("irprop_plus", [1, 1, -1], [5, 1, 0.5], [-0.1, -0.12, 0]),
        ("irprop_plus", [1, -1], [-2, -1], [-0.1, 0.1]),
        ("irprop_plus_full", [1, -1, 1], [1, 2, 3], [-0.1, 0.15, -0.1]),
        ("adpbp90a", [1, 1, -1], [3, 2, 5], [-0.1, -0.18, 0.201]),
        ("adpbp90b", [1, 1, -1, 1], [3, 2, 5, 2], [-0.1, -0.18, 0.18, -0.1029]),
        *[(n, [g] * 3, None, [-0.1, -0.12, -0.144]) for n in RPROPS for g in (1e-30, 1e30, inf)],
        # Non-finite input is undone once, however long it lasts, and shrinks the step once.
        *[(n, [1, nan, nan, 1], None, [-0.1, 0.1, 0, -0.05]) for n in RPROPS],
        *[(n, [1, g, g, 1], None, [-0.1, 0.1, 0, -0.07]) for n in ADPBPS for g in (nan, inf)],
        *[
            (n, [1] * 4, [1, v, v, 1], [-0.1, 0.1, 0, -0.05])
            for n in RPROPS[3:]
            for v in (nan, inf)
        ],
        *[(n, [1] * 4, [1, v, v, 1], [-0.1, 0.1, 0, -0.07]) for n in ADPBPS for v in (nan, inf)],
        # An undo is a move too, and may be the one that led to the NaN.
        ("rprop_plus", [1, -1, nan, -1], None, [-0.1, 0.1, -0.1, 0.05]),
    ],
)
def test_single_steps_in_each_of_two_leaves(name, grads, values, expected):
    values = -np.arange(len(grads)) if values is None else values
    # All cases get one length, so that each rule compiles once.
    inputs = (np.resize(np.float32(numbers), 5) for numbers in (grads, values))
    updates = np.array(updates_of_two_leaves(name, *inputs))[:, : len(grads)]
    np.testing.assert_allclose(updates, [expected] * 2, rtol=1e-6, atol=2e-8)


def test_year_names():
    assert rpropx.rprop93 is rpropx.rprop_plus
    assert rpropx.rprop94 is rpropx.rprop_minus
    assert rpropx.rprop99 is rpropx.irprop_plus
    assert rpropx.rprop99d is rpropx.irprop_minus


@pytest.mark.parametrize("name", ["rprop_minus", "irprop_minus"])
def test_scale_by_forms_are_the_negation(name):
    grads = np.random.default_rng(0).standard_normal((20, 3)).tolist()
    chain = optax.chain(getattr(rpropx, f"scale_by_{name}")(), optax.scale_by_learning_rate(1.0))
    expected = feed(getattr(rpropx, name)(), jnp.zeros(3), grads)[0]
    np.testing.assert_array_equal(feed(chain, jnp.zeros(3), grads)[0], expected)


@each(RPROPS, quick=["irprop_plus"])
def test_state_shows_the_step_size_after_a_flip(make):
    optimizer = make(0.1, eta_minus=0.3, min_step_size=0.02)
    states = feed(optimizer, 0.0, [1, -1, -1, 1], [1, 2, 1, 2])[2]
    np.testing.assert_allclose(states.step_sizes[:2], [0.1, 0.03], rtol=1e-6)
    np.testing.assert_allclose(states.step_sizes[3], 0.02, rtol=1e-6)
    assert states.prev_grad_signs[0] == 1


@each(RPROPS)
def test_rprops_run_without_params(make):
    optimizer = make(0.25)
    assert optimizer.update(1.0, optimizer.init(0.0), value=1.0)[0] == -0.25


@each(RPROPS + ADPBPS, quick=["irprop_plus"])
def test_first_steps_per_parameter(make):
    rates = {"a": 0.5, "b": jnp.array([0.1, 0.2])}
    params = {"a": [jnp.zeros(2), jnp.zeros(())], "b": jnp.zeros((3, 2))}
    optimizer = make(rates)
    updates, _ = optimizer.update(
        optax.tree.ones_like(params), optimizer.init(params), params, value=1
    )
    np.testing.assert_allclose(np.r_[updates["a"][0], updates["a"][1]], -0.5)
    np.testing.assert_allclose(updates["b"], [[-0.1, -0.2]] * 3, rtol=1e-6)


@each(ELEMENTWISE, quick=["irprop_plus"])
def test_automatic_floor_is_a_few_units_in_the_last_place(make):
    sizes = feed(make(), 1000.0, [1, -1] * 100)[2].step_sizes
    assert 2 <= sizes[-1] / np.spacing(np.float32(1000)) <= 16


@each(["rprop_plus", "irprop_plus"])
def test_undo_of_a_step_that_a_bound_cut_short(make):
    path = feed(make(0.5, bounds=(None, 1)), 0.875, [-1, 1], [1, 2])[1]
    np.testing.assert_array_equal(path, [1, 0.875])


@each(ADPBPS)
def test_undo_of_a_huge_step_finds_the_point_again(make):
    path = feed(make(), 3.0, [1e20, nan, 0], [1, nan, 1])[1]
    assert path[-1] == 3


@each(ELEMENTWISE, quick=["irprop_plus"])
def test_update_works_in_place_on_four_bytes(make, cpu_devices):
    optimizer, x = make(), jnp.zeros(100_003)
    state = optimizer.init(x)

    def step(x, state, grad, value):
        update, state = optimizer.update(grad, state, x, value=value)
        return x + update, state

    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(x, state, x, 1.0).compile()
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(state)) < 4.001 * x.size
    assert compiled.memory_analysis().temp_size_in_bytes < 0.1 * x.size


def ellipsoid(x):
    return (0.001 ** (jnp.arange(5) / 4) * x**2).sum()


@slow
@each(RPROPS + ADPBPS)
@pytest.mark.parametrize(("loss", "size"), [(ellipsoid, 5), (rosenbrock, 3)])
def test_sharks_own_test(make, loss, size, x64):
    steps = 1000 if loss is ellipsoid else 10_000 if make.__name__ == "irprop_plus" else 100_000
    step = stepper(make(), loss)

    def best_value(x):
        def body(_, carry):
            x, state = step(*carry[:2])
            return x, state, jnp.fmin(carry[2], loss(x))

        return jax.lax.fori_loop(0, steps, body, (x, make().init(x), loss(x)))[2]

    starts = np.random.default_rng(0).random((100, size))
    assert np.median(jax.jit(jax.vmap(best_value))(starts)) < 1e-15
