"""The factorizations of the bases have JAX's derivatives, and never hand jaxlib a batch."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from support import each

from rpropx._core import factorize

QUICK_COMPILE = True
STACK = np.random.default_rng(0).standard_normal((7, 5, 3))


def gradients(orthonormalized, inverse):
    def score(columns):
        q = orthonormalized(columns)
        return jnp.sin(q @ inverse(q[:3] + 2 * jnp.eye(3))).sum()

    return jax.jit(jax.vmap(jax.grad(score)))


OURS = gradients(factorize.orthonormalized, factorize.inverse)
PLAIN = gradients(lambda x: jnp.linalg.qr(x).Q, jnp.linalg.inv)


def test_the_derivatives_are_those_of_jax(x64):
    np.testing.assert_allclose(OURS(STACK), PLAIN(STACK), rtol=1e-8, atol=1e-12)


def batches_lapack(function, *args):
    calls = re.findall(r"custom_call @lapack.*", function.lower(*args).as_text())
    assert calls
    return any(re.search(r"tensor<\d+x\d+x\d+x", call) for call in calls)


def test_lapack_gets_one_matrix_at_a_time(cpu_devices):
    assert batches_lapack(PLAIN, STACK) and not batches_lapack(OURS, STACK)


@each(["accelerated_limited", "minibatch_rprop"], quick=())
def test_neither_equal_leaves_nor_vmap_make_an_update_batch_them(make, cpu_devices):
    optimizer, params = make(), [jnp.ones((3, 100, 100))] * 4
    state = jax.eval_shape(jax.vmap(optimizer.init), params)
    assert not batches_lapack(jax.jit(jax.vmap(optimizer.update)), params, state, params)
