"""Train a small network on scikit-learn's digits with iRprop+, beside `optax.rprop` and Adam."""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import rpropx

images, labels = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(images / 16, labels, random_state=0)


def logits(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]


def loss(params):
    errors = optax.softmax_cross_entropy_with_integer_labels(logits(params, x_train), y_train)
    return errors.mean() + 1e-4 * optax.tree.norm(params, squared=True)


def train(name, optimizer):
    @jax.jit
    def step(params, state):
        value, grads = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(grads, state, params, value=value)
        return optax.apply_updates(params, updates), state

    first, second = jax.random.split(jax.random.key(0))
    params = {
        "w1": jax.random.normal(first, (64, 32)) / 8,
        "b1": jnp.zeros(32),
        "w2": jax.random.normal(second, (32, 10)) / 6,
        "b2": jnp.zeros(10),
    }
    state = optimizer.init(params)
    print(f"{name:26}", end="")
    for count in range(1, 201):
        params, state = step(params, state)
        if count in (25, 50, 100, 200):
            print(f"{loss(params):8.4f}", end="", flush=True)
    print(f"{(logits(params, x_test).argmax(1) == y_test).mean():20.1%}")


print(f"{'loss after step':26}{25:8}{50:8}{100:8}{200:8}{'held-out accuracy':>20}")
train("rpropx.irprop_plus", optax.chain(optax.clip_by_global_norm(1.0), rpropx.irprop_plus()))
train("rpropx.accelerated_rprop", rpropx.accelerated_rprop())
train("optax.rprop(0.01)", optax.chain(optax.rprop(0.01)))
train("optax.adam(0.03)", optax.chain(optax.adam(0.03)))
