"""What is particular to `accelerated_rprop`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ACCELERATED, each, rosenbrock, slow, stepper, train

import rpropx
from rpropx._accelerated.limited.secant import Memory
from rpropx._accelerated.limited.storage import is_in_use
from rpropx._core.basis import Basis
from rpropx._core.branches import when, when_in_place

QUICK_COMPILE = True


@pytest.mark.parametrize("rank", [4, 40])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("signal", [pytest.param(0, marks=slow), 1])
def test_basis_stays_orthogonal_and_finds_the_leading_direction(rank, axis, signal):
    rng = np.random.default_rng(0)
    leading = np.r_[np.zeros(10), rng.standard_normal(30)]  # invisible to the first axes
    leading /= np.linalg.norm(leading)
    basis = Basis.identity(40, rank, "float32")
    for _ in range(4):
        samples = np.einsum("i,kj->kij", leading, rng.standard_normal((5, 6)))
        samples = signal * (samples + 0.003 * rng.standard_normal(samples.shape))
        basis = basis.refreshed(
            jnp.float32(np.moveaxis(samples, 1, axis + 1)), jnp.ones(5), axis, 0.4
        )
        q = basis.out_of(jnp.eye(40), 0)
        np.testing.assert_allclose(q.T @ q, np.eye(40), atol=1e-5)
        np.testing.assert_allclose(basis.into(jnp.eye(40), 1), q, atol=1e-5)
    assert not signal or abs(q[:, 0] @ leading) > 0.999


def test_memory_equals_dense_bfgs_after_the_ring_wraps(x64):
    rng = np.random.default_rng(0)
    hessian, initial = np.diag(rng.uniform(1, 9, 6)), rng.uniform(0.1, 1, 6)
    ring, pairs = [[jnp.zeros(6)]] * 3, []
    memory = Memory(ring, ring, jnp.zeros((3, 3)), log_weights=jnp.zeros(3), slot=jnp.int32(0))
    for sign in (1, 1, 1, 1, -1, 1):
        s, unit = rng.standard_normal(6), rng.uniform(0.5, 2)
        y = sign * hessian @ s
        memory, _ = memory.pushed(
            [jnp.array(s)], [jnp.array(y / unit)], -jnp.log(unit), jnp.array(True)
        )
        pairs += [(s, y)] * (sign > 0)
    dense = np.diag(initial)
    for s, y in pairs[-3:]:
        left = np.eye(6) - np.outer(s, y) / (s @ y)
        dense = left @ dense @ left.T + np.outer(s, s) / (s @ y)
    grad = rng.standard_normal(6)
    [got] = memory.apply([jnp.array(grad)], lambda x: [initial * x[0]], jnp.zeros(()))
    np.testing.assert_allclose(got, dense @ grad, rtol=1e-10)


@slow
@pytest.mark.parametrize("dense", [None, False])
@pytest.mark.parametrize("form", ["vector", "scalars", "long axis"])
def test_follows_a_valley_across_the_axes(form, dense):
    rng = np.random.default_rng(0)
    size = 200 if form == "long axis" else 12
    rotation = np.float32(np.linalg.qr(rng.standard_normal((size, size)))[0])
    curvature = np.float32(np.r_[np.logspace(5, 0, 12), np.ones(size - 12)])
    x0 = np.float32(rng.standard_normal((size, 160 if form == "long axis" else 1)))

    def loss(x):
        return (curvature[:, None] * (rotation @ jnp.asarray(x).reshape(x0.shape)) ** 2).sum()

    params = {"vector": x0[:, 0], "scalars": list(x0[:, 0]), "long axis": x0}[form]
    ours, classic = (
        loss(train(optimizer, loss, params, 120)[0])
        for optimizer in (rpropx.accelerated_rprop(dense=dense), rpropx.irprop_plus())
    )
    assert ours < 1e-10 * loss(x0) and ours < 1e-4 * classic


@each(["accelerated_rprop", "accelerated_limited"], quick=())
def test_scales_drop_out(make):
    @jax.jit
    def path(loss_scale, x_scale):
        def loss(x):
            return loss_scale * rosenbrock(x / x_scale)

        x0 = x_scale * jnp.array([-1.2, 1, 0.5])
        return train(make(0.01 * x_scale), loss, x0, 150)[2] / x_scale

    plain = path(1.0, 1.0)
    for scales in [(1e-30, 1.0), (1e30, 1.0), (1.0, 1e-15), (1.0, 1e15)]:
        scaled = path(*scales)
        np.testing.assert_allclose(scaled[:8], plain[:8], atol=2e-3, err_msg=str(scales))
        np.testing.assert_allclose(scaled[-1], 1, atol=1e-4, err_msg=str(scales))


BADLY_SCALED = {
    "two scales": (lambda x: (x[0] / 3e-6 - 1) ** 2 + (x[1] / 3e6 - 1) ** 2, [1e-6, 1e6]),
    "brown": (
        lambda x: (x[0] - 1e6) ** 2 + (x[1] - 2e-6) ** 2 + (x[0] * x[1] - 2) ** 2,
        [1.0, 1.0],
    ),
    "powell": (
        lambda x: (1e4 * x[0] * x[1] - 1) ** 2 + (jnp.exp(-x).sum() - 1.0001) ** 2,
        [0.0, 1.0],
    ),
}


@slow
@pytest.mark.parametrize("name", BADLY_SCALED)
def test_badly_scaled_problems(name, x64):
    loss, x0 = BADLY_SCALED[name]
    result = rpropx.minimize(loss, jnp.array(x0), max_steps=2000)
    assert result.value < 1e-12 and result.success


@pytest.mark.parametrize("shapes", [[(10**7,)], [(3000, 3000)], [(10**6, 8)], [(100, 100)] * 20])
def test_memory_is_linear(shapes):
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    state = jax.eval_shape(rpropx.accelerated_rprop().init, params)
    assert sum(4 * x.size for x in jax.tree.leaves(state)) < 80 * sum(x.size for x in params)


def state_shapes(size, dtype="float32", **settings):
    params = jax.ShapeDtypeStruct((size,), dtype)
    return jax.eval_shape(rpropx.accelerated_rprop(**settings).init, params)


@pytest.mark.parametrize(
    ("size", "settings", "pairs", "is_dense"),
    [
        (128, {}, None, True),
        (129, {}, 5, True),
        (2500, {}, 5, True),
        (2501, {}, 5, False),
        (3, {"dense": False}, 5, False),
        (3, {"memory": 7}, 7, False),
        (5000, {"dense": True}, None, True),
        (5000, {"dense": True, "memory": 2}, 2, True),
    ],
    ids=str,
)
def test_settings_and_size_choose_the_models(size, settings, pairs, is_dense):
    state = state_shapes(size, **settings)
    assert (len(state.limited.memory.steps) if is_in_use(state.limited) else None) == pairs
    assert state.dense.factor.shape == ((size, size) if is_dense else ())


def test_the_largest_default_matrix_is_under_100_mb(x64):
    leaves = jax.tree.leaves(state_shapes(2500, "float64"))
    assert sum(x.size * x.dtype.itemsize for x in leaves) < 100e6


def test_mistakes():
    with pytest.raises(ValueError, match="`memory`"):
        rpropx.accelerated_rprop(memory=0)
    with pytest.raises(ValueError, match="`dense` must be"):
        rpropx.accelerated_rprop(dense="yes")
    with pytest.raises(ValueError, match=r"`dense=True` needs .* 4,000.0 GB .* at most 23,170"):
        rpropx.accelerated_rprop(dense=True).init(jnp.zeros(10**6))


@each(ACCELERATED, quick=["accelerated_rprop"])
def test_converges_without_the_loss(make):
    optimizer, x = make(), jnp.array([-1.2, 1, 0.5])

    def step(_, carry):
        x, state = carry
        update, state = optimizer.update(jax.grad(rosenbrock)(x), state, x)
        return x + update, state

    x, _ = jax.lax.fori_loop(0, 300, step, (x, optimizer.init(x)))
    np.testing.assert_allclose(x, 1, atol=1e-4)


def network_loss(params):
    x = jnp.linspace(-2, 2, 100)[:, None]
    hidden = jnp.tanh(jnp.tanh(x @ params[0] + params[1]) @ params[2] + params[3])
    return ((hidden @ params[4] - jnp.sin(3 * x**2)) ** 2).mean()


def network():
    rng = np.random.default_rng(0)
    shapes = [(1, 20), (20,), (20, 20), (20,), (20, 1)]
    return [jnp.asarray(rng.standard_normal(shape) / shape[0] ** 0.5) for shape in shapes]


def lowest_loss(optimizer, loss, params, steps):
    return jax.vmap(loss)(train(optimizer, loss, params, steps)[2]).min()


@slow
def test_a_long_run_gains_from_the_dense_model(x64):
    default, limited = (
        lowest_loss(rpropx.accelerated_rprop(dense=dense), network_loss, network(), 1200)
        for dense in (None, False)
    )
    assert default < 0.1 * limited


@slow
def test_a_float32_run_goes_on_below_the_noise_of_its_value():
    """Near 1e-8 a step gains less than the value's rounding errors, and the slopes must judge."""
    x = jnp.linspace(-1, 1, 64)[:, None]

    def loss(p):
        return (((jnp.tanh(x @ p[0] + p[1]) @ p[2] + 30) - (jnp.sin(3 * x) + 30)) ** 2).mean()

    def lowest(seed):
        keys = jax.random.split(jax.random.key(seed), 3)
        params = list(map(jax.random.normal, keys, [(1, 20), (20,), (20, 1)]))
        return lowest_loss(rpropx.accelerated_rprop(), loss, params, 1000)

    assert jnp.log10(jax.vmap(lowest)(jnp.arange(16))).mean() < -9.7


@slow
def test_a_pinn_whose_points_are_resampled(optimized):
    """u″ = −9·sin(3x), with u(±1) = ±sin(3). The second run has new points at every step."""

    def u(p, x):
        return jnp.tanh(jnp.tanh(x * p[0][0] + p[1]) @ p[2] + p[3]) @ p[4][:, 0]

    def loss(p, sample):
        x = jax.random.uniform(jax.random.key(sample), (64,), minval=-1)
        second = jax.vmap(jax.grad(jax.grad(u, 1), 1), (None, 0))(p, x)
        edges = (u(p, -1.0) + np.sin(3)) ** 2 + (u(p, 1.0) - np.sin(3)) ** 2
        return ((second + 9 * jnp.sin(3 * x)) ** 2).mean() + edges

    @jax.jit
    def error(period):
        optimizer = rpropx.accelerated_rprop()

        def step(i, carry):
            return stepper(optimizer, lambda p: loss(p, i // period))(*carry)

        _, state = jax.lax.fori_loop(0, 1000, step, (network(), optimizer.init(network())))
        x = jnp.linspace(-1, 1, 50)
        return jnp.abs(jax.vmap(u, (None, 0))(state.origins, x) - jnp.sin(3 * x)).max()

    assert error(100) < 1e-4
    assert error(1) < 1e-3


@slow
def test_a_kept_state_is_as_good_as_a_fresh_one_when_the_loss_doubles(x64):
    optimizer = rpropx.accelerated_rprop()

    @jax.jit  # One step compiles once, where `train` would for each length.
    def step(factor, params, state):
        params, state = stepper(optimizer, lambda p: factor * network_loss(p))(params, state)
        return params, state, network_loss(params)

    def run(factor, steps, params, state):
        losses = []
        for _ in range(steps):
            params, state, loss = step(factor, params, state)
            losses.append(loss)
        return params, state, min(losses)

    for steps in (30, 200):  # The dense model takes over in between.
        params, state, _ = run(1.0, steps, network(), optimizer.init(network()))
        kept, fresh = (run(2.0, 150, params, start)[2] for start in (state, optimizer.init(params)))
        assert kept < min(fresh, 0.25 * network_loss(state.origins))


@slow
def test_a_rare_branch_is_skipped_under_vmap():
    calls = []

    def change(x):
        jax.debug.callback(lambda: calls.append(1))
        return x + 1

    twice_batched = jax.vmap(jax.vmap(lambda condition, x: when(condition, change, x)))
    np.testing.assert_array_equal(twice_batched(np.zeros((2, 2), bool), np.ones((2, 2))), 1)
    assert not calls
    np.testing.assert_array_equal(
        twice_batched(np.eye(2, dtype=bool), np.ones((2, 2))), [[2, 1], [1, 2]]
    )
    assert calls


def test_a_branch_in_place_has_the_values_and_derivatives_of_a_branch():
    def scaled(condition, x, factor):
        return when_in_place(jnp.multiply, condition, x, factor)

    both = jax.vmap(jax.value_and_grad(scaled, (1, 2)), (0, None, None))
    values, (by_x, by_factor) = both(np.array([True, False]), 2.0, 3.0)
    np.testing.assert_array_equal([values, by_x, by_factor], [[6, 2], [3, 1], [2, 0]])
    np.testing.assert_array_equal(
        jax.vmap(scaled, (0, None, None))(np.array([True, False]), 2.0, 3.0), values
    )


@slow
def test_stacking_parts_of_one_shape_changes_no_step(x64):
    rng = np.random.default_rng(0)
    start, centres, weights = rng.uniform(0.1, 2, (3, 4, 40, 3))
    weights[0] **= 12  # Such uneven scales make the model balance each part's units.

    def joined(parts):
        return jnp.stack([part.reshape(40, 3) for part in parts])

    def loss(parts):
        errors = weights * (joined(parts) - centres)
        return (errors**2 / weights).sum() + (errors.sum((1, 2)) ** 2).sum()

    def run(parts):
        optimizer = rpropx.accelerated_rprop(dense=False, memory=2, bounds=(0.2, None))
        parts, state, _ = jax.jit(lambda parts: train(optimizer, loss, parts, 9))(parts)
        assert state.limited.is_uneven
        return joined(parts)

    # An axis of length 1 changes nothing, but keeps its part out of the stack.
    np.testing.assert_allclose(run(list(start)), run([*start[:3], start[3][..., None]]), 1e-6)
