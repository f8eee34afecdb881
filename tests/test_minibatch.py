"""What is particular to `minibatch_rprop`."""

import math
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec
from minibatch_reference import Reference
from support import bowl, feed, slow, start, train

import rpropx
from rpropx._core.basis import Basis
from rpropx._minibatch.bases import ranks


def fit(optimizer, x0, rows):
    def step(carry, row):
        x, state = carry
        update, state = optimizer.update((2 * (x - row)).astype(x.dtype), state, x)
        x = optax.apply_updates(x, update)
        return (x, state), x

    x0 = jnp.asarray(x0)
    return jax.lax.scan(step, (x0, optimizer.init(x0)), jnp.asarray(rows))[1]


@pytest.mark.parametrize("x0", [0.0, 5.0])
def test_finds_the_mean_and_not_the_median(x0):
    rows = np.random.default_rng(0).permuted(np.tile([0.0] * 9 + [10], (1000, 1)), axis=1).ravel()
    assert abs(fit(rpropx.minibatch_rprop(), x0, rows)[-1] - 1) < 0.02
    assert abs(fit(rpropx.irprop_minus(), x0, rows)[-1] - 1) > 0.5


@slow
def test_independent_draws_leave_no_bias():
    rows = 10.0 * (np.random.default_rng(0).random((10_000, 200)) < 0.1)
    ends = fit(rpropx.minibatch_rprop(), jnp.zeros(200), rows)[-1]
    assert abs(ends.mean() - 1) < 0.02 and ends.std() < 0.15


@slow
@pytest.mark.parametrize("goal", [1e-4, 1e4])
def test_far_from_the_first_step_size(goal):
    rows = goal * np.random.default_rng(0).normal(1, 0.1, 5000)
    np.testing.assert_allclose(fit(rpropx.minibatch_rprop(), 0.0, rows)[-1], goal, rtol=0.02)


def test_scale_of_the_gradient_drops_out():
    grads = np.float32(np.random.default_rng(0).normal(0.2, 1, (300, 3)))
    paths = [
        feed(rpropx.minibatch_rprop(), jnp.ones(3), grads * s)[1] for s in (1, 2.0**-90, 2.0**90)
    ]
    np.testing.assert_allclose(paths[1:], [paths[0]] * 2, atol=1e-4)


def test_nan_undoes_the_last_move_of_its_coordinate_once():
    grads = np.ones((12, 2), "float32")
    grads[10:, 0] = np.nan
    updates, _, states = feed(rpropx.minibatch_rprop(), jnp.zeros(2), grads)
    assert updates[10, 0] == -updates[9, 0] > 0 and updates[11, 0] == 0 and updates[11, 1] < 0
    assert states.step_sizes[10, 0] < 0.8 * states.step_sizes[10, 1]


@pytest.mark.parametrize(
    "shape, expected_ranks",
    [
        ((4, 3), {0: 1, 1: 3}),
        pytest.param((7,), {}, marks=slow),
        pytest.param((2, 1, 3, 12), {0: 2, 2: 3, 3: 2}, marks=slow),
    ],
    ids=str,
)
def test_follows_the_reference(shape, expected_ranks, x64):
    rng = np.random.default_rng(0)
    params, scales = rng.normal(0, 0.15, shape), np.exp(rng.normal(0, 1, shape))
    # The means range from noise to a steady slope, and the noise has outliers.
    grads = scales * (rng.normal(0, 2, shape) + rng.standard_t(2, (500, *shape)))
    grads *= np.where(rng.random(grads.shape) < 0.003, 100, 1)
    _, path, states = feed(rpropx.minibatch_rprop(weight_decay=0.03), params, grads)
    reference = Reference(params, expected_ranks, weight_decay=0.03)
    np.testing.assert_allclose(path, [reference.step(grad) for grad in grads], 1e-6, 1e-8)
    np.testing.assert_allclose(states.step_sizes[-1], reference.sizes, 1e-6)


def test_weight_decay_is_decoupled_and_follows_the_mask():
    params = {"w": jnp.full(3, 2.0), "b": jnp.full(2, 2.0)}

    def first_update(scale, **settings):
        optimizer = rpropx.minibatch_rprop(**settings)
        grads = optax.tree.full_like(params, scale)
        return optimizer.update(grads, optimizer.init(params), params)[0]

    # The direction is 1 at any scale, and the decay adds 0.25 × 2 to it.
    plain = first_update(1.0)
    decayed = optax.tree.scale(1.5, plain)
    for scale in (1e-3, 1e3):
        chex.assert_trees_all_close(first_update(scale, weight_decay=0.25), decayed)
    for mask in ({"w": True, "b": False}, lambda p: jax.tree.map(lambda x: x.size > 2, p)):
        got = first_update(1.0, weight_decay=0.25, mask=mask)
        chex.assert_trees_all_close(got, {"w": decayed["w"], "b": plain["b"]})


@slow
def test_weight_decay_is_stable_at_any_step_size():
    _, path, _ = feed(rpropx.minibatch_rprop(1e4, weight_decay=0.1), 1e5, jnp.zeros(300))
    assert np.abs(path).max() <= 1e5 and abs(path[-1]) < 1


@pytest.mark.parametrize(
    "settings, error, message",
    [
        ({"weight_decay": -0.1}, ValueError, "`weight_decay` must be finite and at least 0"),
        ({"weight_decay": optax.constant_schedule(0.1)}, TypeError, "`weight_decay` must be num"),
        ({"mask": {"w": 0.5, "b": True}}, TypeError, "`mask` must hold booleans"),
        ({"mask": lambda params: params}, TypeError, "`mask` must hold booleans"),
        ({"mask": {"w": True}}, ValueError, "`mask` does not fit the parameters"),
        ({"basis": "yes"}, TypeError, "`basis` must be True or False"),
    ],
)
def test_mistaken_settings(settings, error, message):
    with pytest.raises(error, match=message):
        rpropx.minibatch_rprop(**settings).init(start())


def test_a_state_with_another_basis_is_an_error():
    optimizer, state = rpropx.minibatch_rprop(), rpropx.minibatch_rprop(basis=False).init(start())
    with pytest.raises(ValueError, match="another `basis`"):
        optimizer.update(start(), state, start())
    with pytest.raises(ValueError, match="another `basis`"):
        rpropx.upgrade(state, optimizer.init(start()))


def test_optax_sharding_recipe_reaches_every_array():
    optimizer, params = rpropx.minibatch_rprop(), start() | {"b": jnp.ones(4, "bfloat16")}
    state, given = optimizer.init(params), {"w": PartitionSpec("x", None), "b": PartitionSpec("x")}
    specs = optax.tree.map_params(
        optimizer,
        lambda _, spec: spec,
        state,
        given,
        transform_non_params=lambda x: PartitionSpec(*[None] * x.ndim),
    )
    assert jax.tree.structure(specs) == jax.tree.structure(state)
    for field, spec in zip(state, specs):
        assert spec == (given if isinstance(field, dict) else PartitionSpec(*[None] * field.ndim))


@slow
def test_lookahead_resets_the_state_in_a_compiled_loop():
    inner, params = rpropx.minibatch_rprop(), start() | {"b": jnp.ones(4, "bfloat16")}
    optimizer = optax.lookahead(inner, sync_period=5, slow_step_size=0.5, reset_state=True)

    def step(_, carry):
        both, state = carry
        updates, state = optimizer.update(jax.grad(bowl)(both.fast), state, both)
        return optax.apply_updates(both, updates), state

    both = optax.LookaheadParams.init_synced(params)
    both, state = jax.lax.fori_loop(0, 100, step, (both, optimizer.init(both)))
    chex.assert_trees_all_equal(state.fast_state, inner.init(params), strict=True)
    assert bowl(both.slow) < bowl(params)


@pytest.mark.parametrize(
    "shape, dtype, most",
    [
        ((64, 64), "float32", 37),
        ((64, 64), "bfloat16", 40),
        ((96, 97), "bfloat16", 40),
        ((3, 3, 64, 64), "float32", 26),
        ((8, 8), "float32", 37),
        ((10**6, 64), "float32", 23.01),
    ],
    ids=str,
)
def test_bytes_per_parameter(shape, dtype, most):
    state = jax.eval_shape(rpropx.minibatch_rprop().init, jax.ShapeDtypeStruct(shape, dtype))
    used = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    assert used < most * math.prod(shape)


def lowered_update(shapes):
    optimizer = rpropx.minibatch_rprop()

    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    state = jax.eval_shape(optimizer.init, params)
    return jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params)


@slow
@pytest.mark.usefixtures("cpu_devices")
def test_an_ordinary_step_writes_only_the_state_and_the_parameters():
    every_step = lowered_update([(100_003,)]).compile().as_text().split("\nENTRY")[1]
    written = re.findall(r"= f\d+\[100003\]\S* (fusion|copy)\(", every_step)
    assert "copy" not in written and 0 < len(written) <= 6


def test_alike_layers_share_their_factorizations():
    few, many = (lowered_update([(12, 8)] * n).as_text() for n in (2, 6))
    factorization = re.compile(r"call @qr|geqrf")  # Newer versions of JAX inline the call.
    assert 0 < len(factorization.findall(few)) == len(factorization.findall(many))


@slow
def test_under_vmap_the_bases_turn_no_more_often(monkeypatch):
    turns, turned = [], Basis.turned

    def counted(basis, decay):
        jax.debug.callback(lambda: turns.append(None))
        return turned(basis, decay)

    monkeypatch.setattr(Basis, "turned", counted)
    optimizer, params = rpropx.minibatch_rprop(), jnp.ones((2, 6, 6))
    update, state = jax.jit(jax.vmap(optimizer.update)), jax.vmap(optimizer.init)(params)
    for _ in range(30):
        _, state = update(params, state, params)
    jax.effects_barrier()
    assert len(turns) == len([1, 4, 9, 16, 25])


def test_which_axes_learn_a_basis():
    """These decide the layout of a checkpoint."""
    assert ranks((768, 3072)) == {0: 32, 1: 32}
    assert ranks((3, 3, 16, 128)) == {0: 3, 1: 3, 2: 16, 3: 32}
    assert ranks((5000, 16)) == {1: 16}
    assert ranks((50_000, 768)) == ranks((100, 1)) == ranks(()) == {}


@slow
def test_a_bounded_matrix_ends_at_the_constrained_minimum():
    """A rotated step that is then cut by the box would stop elsewhere."""
    mixing = np.eye(3) + 0.6

    def loss(w):
        return ((mixing @ (w - np.array([[2.0], [0.0], [-1.0]]))) ** 2).sum()

    w = train(rpropx.minibatch_rprop(bounds=(None, 1)), loss, jnp.zeros((3, 3)), 3000)[0]
    assert (w[0] == 1).all()
    np.testing.assert_allclose(jax.grad(loss)(w)[1:], 0, atol=1e-3)


@slow
def test_forgets_as_the_reference_does(x64):
    """First all gradients fall, then those of one coordinate, and at last noise becomes a slope."""
    rng, t = np.random.default_rng(0), np.arange(900)[:, None]
    grads = rng.standard_normal((900, 6)) * np.where(t < 200, 1e4, 1)
    grads[400:, 0] /= 1e3
    grads[600:] = 1e-3 * (1 + 0.1 * grads[600:])
    grads[:, 1] *= t[:, 0] % 150 == 0
    for params in (np.linspace(1, 2, 6), np.zeros(6)):
        reference = Reference(params, {})
        path = feed(rpropx.minibatch_rprop(), params, grads)[1]
        np.testing.assert_allclose(path, [reference.step(grad) for grad in grads], 1e-6, 1e-9)
