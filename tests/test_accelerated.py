"""What is particular to `accelerated_rprop`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import rosenbrock, train

import rpropx
from rpropx._accelerated.basis import Basis
from rpropx._accelerated.secant import Memory


@pytest.mark.parametrize("rank", [4, 40])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("signal", [0, 1])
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
    memory, pairs = Memory.empty([jnp.zeros(6)], 3), []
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
    [got], _ = memory.apply([jnp.array(grad)], lambda x: [initial * x[0]], jnp.zeros(()))
    np.testing.assert_allclose(got, dense @ grad, rtol=1e-10)


@pytest.mark.parametrize("form", ["vector", "scalars", "long axis"])
def test_follows_a_valley_across_the_axes(form):
    rng = np.random.default_rng(0)
    size = 200 if form == "long axis" else 12
    rotation = np.float32(np.linalg.qr(rng.standard_normal((size, size)))[0])
    curvature = np.float32(np.r_[np.logspace(5, 0, 12), np.ones(size - 12)])
    x0 = np.float32(rng.standard_normal((size, 160 if form == "long axis" else 1)))

    def loss(x):
        return (curvature[:, None] * (rotation @ jnp.asarray(x).reshape(x0.shape)) ** 2).sum()

    params = {"vector": x0[:, 0], "scalars": list(x0[:, 0]), "long axis": x0}[form]
    ours, classic = (
        loss(train(make(), loss, params, 120)[0])
        for make in (rpropx.accelerated_rprop, rpropx.irprop_plus)
    )
    assert ours < 1e-10 * loss(x0) and ours < 1e-4 * classic


@pytest.mark.parametrize(("loss_scale", "x_scale"), [(1e-30, 1), (1e30, 1), (1, 1e-15), (1, 1e15)])
def test_scales_drop_out(loss_scale, x_scale):
    def path(loss_scale, x_scale):
        optimizer, x0 = (
            rpropx.accelerated_rprop(0.01 * x_scale),
            x_scale * jnp.array([-1.2, 1, 0.5]),
        )
        return (
            train(optimizer, lambda x: loss_scale * rosenbrock(x / x_scale), x0, 150)[2] / x_scale
        )

    plain, scaled = path(1, 1), path(loss_scale, x_scale)
    np.testing.assert_allclose(scaled[:8], plain[:8], atol=2e-3)
    np.testing.assert_allclose(scaled[-1], 1, atol=1e-4)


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


def test_memory_argument():
    assert rpropx.accelerated_rprop(memory=7).init(1.0).model.memory.inverse.shape == (7, 7)
    with pytest.raises(ValueError, match="`memory`"):
        rpropx.accelerated_rprop(memory=0)
