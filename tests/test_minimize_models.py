"""Whole models as `x0`, and `frozen=`."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import slow

import rpropx
from rpropx import Status

QUICK_COMPILE = True
minimize = functools.partial(rpropx.minimize, optimizer=rpropx.irprop_plus())
X = jnp.float32(np.random.default_rng(0).standard_normal((20, 2)))
Y = X @ jnp.array([[1.0], [-2.0]]) + 3


class Net(eqx.Module):
    linear: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    activation: object
    key: jax.Array
    counts: jax.Array
    gain: float

    def __init__(self, seed):
        self.key, self.counts, self.gain = jax.random.PRNGKey(seed), jnp.arange(2), 2.0
        self.linear = eqx.nn.Linear(2, 1, key=self.key)
        self.norm = eqx.nn.BatchNorm(2, "batch", channelwise_affine=False, mode="ema")
        self.dropout, self.activation = eqx.nn.Dropout(0.25), lambda x: x

    def __call__(self, x):
        gain = self.gain if self.gain > 1 else 1  # This needs a Python number.
        return self.activation(gain * self.linear(self.dropout(x, key=self.key) + x))


def equinox_loss(net):
    statistics = sum((leaf**2).sum() for leaf in jax.tree.leaves(net.norm) if eqx.is_array(leaf))
    return ((jax.vmap(net)(X) - Y) ** 2).mean() + statistics + net.dropout.p


def test_an_equinox_model_trains_only_its_parameters(compilations):
    net = Net(0)
    result = minimize(equinox_loss, net)
    trained = result.params
    assert result.success and isinstance(trained, Net)
    np.testing.assert_allclose(jax.vmap(trained)(X), Y, atol=2e-2)
    assert eqx.tree_equal(eqx.tree_at(lambda n: n.linear, trained, net.linear), net)
    assert len(jax.tree.leaves(result.grad)) == 2 and "Net" in repr(result)

    again = eqx.tree_at(lambda n: n.key, trained, jax.random.PRNGKey(1))
    compilations.clear()
    assert minimize(equinox_loss, again).success and not compilations


@slow
def test_an_equinox_model_with_bounds_and_frozen_under_a_transformation():
    net = eqx.nn.MLP(2, 1, width_size=2, depth=0, key=jax.random.key(0))
    frozen = eqx.tree_at(lambda n: n.layers[0].bias, jax.tree.map(lambda _: False, net), True)

    @eqx.filter_jit
    @eqx.filter_vmap
    def fit(y):
        def loss(net):
            return ((jax.vmap(net)(X - X.mean(0)) - y) ** 2).mean()

        return minimize(loss, net, bounds=(-1.5, None), frozen=frozen, optimizer=optax.adam(0.1))

    result = fit(jnp.stack([Y, Y / 2]))
    [layer] = result.params.layers
    assert result.success.all() and (layer.bias == net.layers[0].bias).all()
    assert layer.weight[0, 0, 1] == -1.5
    np.testing.assert_allclose(layer.weight[1, 0], [0.5, -1], atol=1e-2)


@slow
def test_a_flax_nnx_model_trains_each_param_once(compilations):
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.BatchNorm(2, use_bias=False, use_scale=False, rngs=rngs)
            self.dropout = nnx.Dropout(0.1, rngs=rngs)
            self.first = nnx.Linear(2, 1, rngs=rngs)
            self.second = self.first

        def __call__(self, x):
            return self.first(self.norm(x)) + self.second(self.dropout(x))

    def loss(model):
        return ((model(X) - Y) ** 2).sum()

    model = Model(nnx.Rngs(0))
    before = jax.tree.map(jnp.copy, nnx.state(model))
    for switch in (model.train, model.eval):
        switch()
        result = minimize(loss, model)
        trained = result.params
        assert result.success and isinstance(trained, Model)
        assert trained.first.kernel is trained.second.kernel
        assert trained.dropout.rate == 0.1 and trained.dropout.rngs.count[...] == 0
        assert (trained.norm.mean[...] == 0).all() and (trained.norm.var[...] == 1).all()
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), nnx.state(model), before))
    np.testing.assert_allclose(trained.first.kernel[:, 0], [0.5, -1], atol=1e-3)

    compilations.clear()
    assert minimize(loss, trained).success and not compilations
    errors = rpropx.uncertainty(loss, result)
    columns = 2 * np.column_stack([np.ones(len(X)), X])
    expected = np.linalg.inv(2 * columns.T @ columns)[0, 0] ** 0.5
    np.testing.assert_allclose(errors.standard_errors.first.bias[...], expected, rtol=1e-3)


def coupled(p):
    """Its gradient is NaN at an entry of 0 in `p["a"]`."""
    return ((p["a"] - p["b"]) ** 2).sum() + (p["b"] - p["c"]) ** 2 + 0 * jnp.sqrt(p["a"][0] ** 2)


@pytest.mark.parametrize(
    "optimizer",
    [
        rpropx.irprop_plus(),
        pytest.param(None, marks=slow),
        pytest.param(optax.adamw(0.1, weight_decay=1e-9), marks=slow),
    ],
    ids=["irprop_plus", "default", "adamw"],
)
def test_frozen_entries_stay_and_do_not_count(optimizer):
    x0 = {"a": np.array([0, 1, 7.1], "float32"), "b": 0.5, "c": np.float32(5.3)}
    frozen = {"a": [True, False, True], "b": False, "c": True}
    result = minimize(coupled, x0, frozen=frozen, bounds=(None, 5), optimizer=optimizer)
    a, b, c = result.params.values()
    assert result.status == Status.CONVERGED
    assert a[0] == 0 and a[2] == x0["a"][2] and c == x0["c"]
    np.testing.assert_allclose([a[1], b], 12.4 / 3, rtol=1e-3)
    assert result.grad["c"] is None and result.grad["a"][2] == 0
    assert result.frozen["a"].tolist() == frozen["a"] and not result.on_bound["a"].any()


def chain(x):
    return (jnp.diff(jnp.asarray(x)) ** 2).sum()


@slow
def test_a_batch_of_masks():
    def solve(frozen):
        return minimize(chain, jnp.array([1.0, 2.0, 9.0]), frozen=frozen).params

    found = jax.vmap(solve)(jnp.array([[1, 0, 1], [0, 1, 0], [1, 1, 1]], bool))
    np.testing.assert_allclose(found, [[1, 5, 9], [2, 2, 2], [1, 2, 9]], rtol=1e-3)


@slow
def test_a_profile_takes_its_frozen_value_from_x0():
    frozen, state = [True] + [False] * 19, None
    for value in (1.0, 2.0):
        result = minimize(chain, [value] + [0.0] * 19, frozen=frozen, state=state)
        state = result.state
        assert result.success and result.params[0] == value
        np.testing.assert_allclose(result.params, value, rtol=1e-3)


def test_a_frozen_subtree_has_no_state():
    x0 = {"body": [jnp.ones((300, 300)), jnp.ones(300)], "head": jnp.ones(2)}

    def fit():
        frozen = {"body": True, "head": False}
        return minimize(lambda p: p["head"] @ p["body"][1][:2], x0, frozen=frozen).state

    assert max(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(fit))) == 2


@pytest.mark.parametrize(
    ("frozen", "message"),
    [
        (True, "nothing to optimize"),
        (["a"], r"`frozen\[0\]` must be True, False or a boolean array"),
        ({"a": 1, "b": 0}, r"`frozen\['a'\]` must be True"),
        ({"a": True}, "`frozen` does not fit `x0`"),
        ({"a": np.ones(3, bool), "b": False}, "`frozen` does not fit `x0`"),
    ],
)
def test_mistakes_in_frozen(frozen, message):
    with pytest.raises((TypeError, ValueError), match=message):
        minimize(lambda p: p["b"], {"a": np.zeros(2), "b": 1.0}, frozen=frozen)
