"""The factorizations of the bases have JAX's derivatives, and never hand jaxlib a batch."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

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


@pytest.mark.parametrize(("function", "is_batched"), [(OURS, False), (PLAIN, True)])
def test_lapack_gets_one_matrix_at_a_time(function, is_batched, cpu_devices):
    calls = re.findall(r"custom_call @lapack.*", function.lower(STACK).as_text())
    assert calls and any("tensor<7x" in call for call in calls) == is_batched
