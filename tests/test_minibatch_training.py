"""`minibatch_rprop` on real training runs: long ones do not undo their work, and bases pay."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy
from sklearn import datasets
from support import slow

import rpropx

pytestmark = slow

ROUNDING = 1e-6  # A float32 cross-entropy below this is as good as 0.


def snapshots(loss, params, counts, *, rows, batch, **settings):
    """The parameters after each of `counts` steps on `loss(params, some_rows)`."""
    optimizer = rpropx.minibatch_rprop(**settings)

    def step(carry, chosen):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params, chosen), state, params)
        return (optax.apply_updates(params, updates), state), None

    stretch = jax.jit(lambda carry, batches: jax.lax.scan(step, carry, batches)[0])
    rng, carry = np.random.default_rng(0), (params, optimizer.init(params))
    for count in range(counts[0], counts[-1] + 1, counts[0]):
        carry = stretch(carry, rng.integers(0, rows, (counts[0], batch)))
        if count in counts:
            yield carry[0]


def network(*widths):
    rng = np.random.default_rng(0)
    shapes = itertools.pairwise(widths)
    return [(jnp.array(rng.normal(0, a**-0.5, (a, b))), jnp.zeros(b)) for a, b in shapes]


def logits(layers, x, normalize=False):
    (w, b), (out, bias) = layers
    hidden = x @ w + b
    return jax.nn.relu(jax.nn.standardize(hidden) if normalize else hidden) @ out + bias


def digits():
    x, y = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    return jnp.array(x[order] / 16), jnp.array(y[order])


def test_rare_features_keep_improving():
    rng = np.random.default_rng(0)
    zipf = 1 / np.arange(1, 2001)
    features = jnp.array(rng.choice(2000, (50_000, 5), p=zipf / zipf.sum()))
    labels = rng.logistic(size=50_000) < rng.standard_normal(2000)[features].sum(1)

    def loss(w, rows):
        scores = w[features[rows]].sum(1)
        return optax.sigmoid_binary_cross_entropy(scores, jnp.float32(labels)[rows]).mean()

    path = snapshots(loss, jnp.zeros(2000), [1000, 10_000, 100_000], rows=50_000, batch=32)
    early, middle, late = (loss(w, slice(None)) for w in path)
    assert early > middle > late


def test_a_rare_gradient_finds_the_mean_and_not_the_median():
    """Each weight is seen once in 500 steps, with a target of 0 four times in five, or else 5."""

    def loss(w, rows):
        return ((w[rows // 5] - 5.0 * (rows % 5 == 0)) ** 2).sum()

    [w] = snapshots(loss, jnp.ones(500), [100_000], rows=2500, batch=1)
    assert abs(w.mean() - 1) < 0.15


def test_a_classifier_that_fits_its_data_stays_as_good():
    x, y = digits()

    def loss(layers, rows):
        return cross_entropy(logits(layers, x[rows]), y[rows]).mean()

    [layers] = snapshots(loss, network(64, 32, 10), [50_000], rows=1400, batch=32)
    assert loss(layers, slice(1400)) < 1e-5 and loss(layers, slice(1400, None)) < 0.1
    assert (logits(layers, x[1400:]).argmax(1) == y[1400:]).mean() > 0.975


@pytest.mark.parametrize(
    "normalize, rows, steps, wide",
    # Once a float32 loss is exactly 0, its gradient is rounding errors. The weights may drift along
    # those, as they do with Adam, so the longest run is in float64.
    [(False, 40, 1_000_000, True), (True, 40, 100_000, False), (True, 1400, 100_000, False)],
    ids=["exact fit", "normalized exact fit", "normalized and noisy"],
)
def test_ten_times_the_steps_never_raise_the_loss(normalize, rows, steps, wide, configure):
    configure(jax_enable_x64=wide)
    x, y = digits()
    x, y = x[:, 26:38], y % 3

    def loss(layers, rows):
        return cross_entropy(logits(layers, x[rows], normalize), y[rows]).mean()

    counts = [steps // 1000, steps // 100, steps // 10, steps]
    path = list(snapshots(loss, network(12, 8, 3), counts, rows=rows, batch=8))
    assert np.diff([loss(layers, slice(rows)) for layers in path]).max() < ROUNDING
    before, after = map(optax.tree.norm, path[-2:])
    assert after < 3 * before


def test_the_basis_undoes_correlated_inputs():
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.standard_normal((12, 12)))[0]
    x = jnp.array(rng.standard_normal((2000, 12)) * np.logspace(0, -2, 12) @ rotation)
    y = x @ rng.standard_normal((12, 12))

    def loss(w, rows):
        return ((x[rows] @ w - y[rows]) ** 2).mean()

    def final_loss(basis):
        [w] = snapshots(loss, jnp.zeros((12, 12)), [1000], rows=2000, batch=32, basis=basis)
        return loss(w, slice(None))

    assert final_loss(basis=True) < 0.5 * final_loss(basis=False)
