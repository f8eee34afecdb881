"""What every optimizer promises under JAX's transformations, types and modes."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from support import CLASSIC, KERNELS, bowl, each, is_finite, matrix, slow, start, stepper, train

import rpropx

QUICK_COMPILE = True
STEPS = 12
CLOSE = dict(rtol=2e-3, atol=2e-4)


@each()
def test_converges(make):
    assert isinstance(make(), optax.GradientTransformationExtraArgs)
    assert bowl(train(make(), bowl, start(), 2000)[0]) < 1e-8


@each(KERNELS, quick=["irprop_plus"])
def test_second_call_compiles_nothing(make, compilations):
    step = jax.jit(stepper(make(), bowl))
    carry = step(start(), make().init(start()))
    assert compilations
    compilations.clear()
    step(*step(*carry))
    assert not compilations


@each(KERNELS, quick=["irprop_plus"])
def test_ignores_unknown_keywords(make):
    params, optimizer = start(), make()
    plain = optimizer.update(params, optimizer.init(params), params, value=1.0)
    extra = dict(value=1.0, grad=params, value_fn=bowl, anything="else")
    chex.assert_trees_all_equal(
        optimizer.update(params, optimizer.init(params), params, **extra), plain
    )


@each(KERNELS)
def test_init_from_shapes(make):
    shapes = jax.eval_shape(start)
    chex.assert_trees_all_equal(
        make(bounds=(-2, 2)).init(shapes), make(bounds=(-2, 2)).init(start())
    )


@each()
def test_state_is_a_named_tuple_that_hides_nothing_from_optax(make):
    state = make(0.25).init(start())
    assert state._fields
    assert [optax.tree.get(state, name) for name in ("value", "grad", "count")] == [None] * 3
    chex.assert_trees_all_equal(rpropx.step_sizes(state), optax.tree.full_like(start(), 0.25))


def in_python(step, carry):
    for _ in range(STEPS):
        carry = step(*carry)
    return carry


def in_a_branch_of_a_while_loop(step, carry):
    def every_other_turn(loop):
        turn, carry = loop
        return turn + 1, lax.cond(turn % 2, step, lambda *carry: carry, *carry)

    return lax.while_loop(lambda loop: loop[0] < 2 * STEPS, every_other_turn, (0, carry))[1]


LOOPS = {
    "donation": lambda step, carry: in_python(jax.jit(step, donate_argnums=(0, 1)), carry),
    "eager": in_python,
    "while_loop and cond": in_a_branch_of_a_while_loop,
}


@functools.cache
def by_scan(make):
    return train(make(0.1, bounds=(-2, 0.9)), bowl, start(), STEPS)[0]


@matrix("loop", LOOPS, quick=["irprop_plus", "adpbp90b"])
def test_every_loop_equals_scan(make, loop):
    optimizer, params = make(0.1, bounds=(-2, 0.9)), start()
    got = LOOPS[loop](stepper(optimizer, bowl), (params, optimizer.init(params)))[0]
    chex.assert_trees_all_close(got, by_scan(make), **CLOSE)


@each(quick=["irprop_plus"])
def test_vmap_over_problems_and_settings_equals_separate_runs(make, x64):
    @jax.jit
    def run(centre, rate, upper):
        params, state, _ = train(
            make(rate, bounds=(None, upper)), lambda p: bowl(p, centre), start("float64"), STEPS
        )
        return params, state

    inputs = jnp.array([[0.3, -0.4, 2.0], [0.013, 0.11, 0.47], [3.0, 1.0, 1.5]])
    params, state = jax.vmap(run)(*inputs)
    batch = params, rpropx.step_sizes(state)
    for i, row in enumerate(inputs.T):
        params, state = run(*row)
        got_params, got_sizes = jax.tree.map(lambda x, i=i: x[i], batch)
        chex.assert_trees_all_close(got_params, params, **CLOSE)
        chex.assert_trees_all_close(got_sizes, rpropx.step_sizes(state), rtol=0.02)


def tree_of(kind):
    kinds = ["float16", "bfloat16", "float32", float, "complex64", complex]
    return [start(dtype)["w"] for dtype in kinds] if kind == "mixed" else start(kind)


@matrix(
    "kind, wide",
    [
        ("mixed", True),
        ("mixed", False),
        ("float32", True),
        ("float16", False),
        ("complex64", False),
    ],
)
def test_types_under_the_strictest_modes(make, kind, wide, configure):
    configure(jax_enable_x64=wide)
    params = tree_of(kind)
    optimizer = make(np.float64(0.1), bounds=(np.float64(-3), np.full((), np.inf)))
    evaluate = jax.jit(jax.value_and_grad(bowl))
    first_value, grads = evaluate(params)
    configure(jax_debug_nans=True, jax_debug_infs=True)
    state = optimizer.init(params)
    types = jax.tree.map(jax.typeof, state)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert jax.tree.map(jax.typeof, optimizer.init(params)) == types
    for _ in range(150):
        value, grads = evaluate(params)
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            updates, state = optimizer.update(optax.tree.conj(grads), state, params, value=value)
            params = optax.apply_updates(params, updates)
        assert jax.tree.map(jax.typeof, state) == types
        chex.assert_trees_all_equal_dtypes(updates, grads)
    assert value < 0.05 * first_value


@matrix("param, grad", [("bfloat16", "float32"), ("float32", "float16"), ("float32", "float64")])
def test_gradients_of_another_dtype(make, param, grad, x64):
    optimizer, params = make(0.3, bounds=(-1, 0.3)), optax.tree.scale(0.3, start(param))
    params = optax.tree.cast(params, param)
    state = first = optimizer.init(params)

    @jax.jit
    def step(params, state):
        grads = optax.tree.cast(jax.grad(bowl)(params), grad)
        updates, state = optimizer.update(grads, state, params, value=bowl(params))
        chex.assert_trees_all_equal_dtypes(updates, grads)
        return optax.apply_updates(params, updates), state

    for _ in range(100):
        params, state = step(params, state)
        assert params["w"].astype("float32").max() <= np.float32(0.3)
    chex.assert_trees_all_equal_dtypes(state, first)
    assert is_finite(state) and params["w"].min() > 0.25


def lowered(platform, function, *inputs):
    return jax.export.export(jax.jit(function), platforms=[platform])(*inputs).mlir_module()


@matrix("platform, rows", [("cuda", 50), ("tpu", 4)])
def test_lowers_for_accelerators_at_full_precision(make, platform, rows, configure):
    configure(jax_default_matmul_precision=None)
    optimizer = make(bounds=(-2, 2))

    def everything(params, control):
        params, state = stepper(optimizer, bowl)(params, optimizer.init(params))
        result = rpropx.minimize(bowl, params, optimizer=optimizer, history=True, max_steps=5)
        return jax.tree.leaves((state, rpropx.step_sizes(state), result)), control @ control

    inputs = start() | {"w": jnp.ones((rows, 3))}, jnp.ones((7, 7))
    text = lowered(platform, everything, *inputs)
    assert "stablehlo.while" in text
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    # The control is the one product at the default precision, and shows that such are found.
    [imprecise] = [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line]
    assert "7x7xf32" in imprecise
    assert len(products) > 1 or make.__name__ != "accelerated_rprop"


def branches_and_loops(text):
    """Those that a GPU's host waits for. XLA removes a branch whose index is a constant."""
    two_way = len(re.findall(r"^ *}, {$", text, re.MULTILINE))
    constant = len(re.findall(r'"stablehlo.case"\(%c[_\d]*\) \({\n.*\n *}, {', text))
    return two_way - constant + text.count("stablehlo.while")


@each(CLASSIC, quick=["adpbp90b"])
def test_a_classic_update_never_blocks_a_gpus_host(make):
    inputs = stepper(make(), bowl), start(), make().init(start())
    assert branches_and_loops(lowered("cuda", *inputs)) == 0
    assert branches_and_loops(lowered("cpu", *inputs)) > 0 or not make.needs_value


@slow
def test_minimize_steps_without_a_branch_on_a_gpu():
    def run(x):
        return rpropx.minimize(bowl, x, optimizer=rpropx.irprop_minus()).params

    on_cpu, on_gpu = (branches_and_loops(lowered(name, run, start())) for name in ("cpu", "cuda"))
    assert on_gpu == on_cpu - 1


@each(KERNELS, quick=["irprop_plus"])
def test_float64_on_a_tpu_casts_no_bits_or_is_refused(make, x64):
    params = start("float64")
    inputs = stepper(make(), bowl), params, make().init(params)
    if hasattr(inputs[-1], "packed"):
        with pytest.raises(ValueError, match="TPU only emulates float64"):
            lowered("tpu", *inputs)
    else:
        assert not re.search("bitcast_convert.*f64", lowered("tpu", *inputs))
