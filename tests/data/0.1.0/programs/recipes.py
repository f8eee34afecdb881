import jax
import jax.numpy as jnp
import optax

import rpropx

x = jax.random.normal(jax.random.key(0), (50, 3))
y = x @ jnp.array([[1.0], [-2.0], [0.5]])


def error(prediction):
    return ((prediction - y) ** 2).mean()

optimizer = optax.chain(optax.clip_by_global_norm(10.0), rpropx.irprop_plus(bounds=(-5, 5)))
w = jnp.zeros((3, 1))
state = optimizer.init(w)

value, grads = jax.value_and_grad(lambda w: error(x @ w))(w)
updates, state = optimizer.update(grads, state, w, value=value)
print(rpropx.step_sizes(state))

from flax import nnx

model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
trainer = nnx.Optimizer(model, rpropx.accelerated_rprop(), wrt=nnx.Param)


@nnx.jit
def step(model, trainer):
    value, grads = nnx.value_and_grad(lambda model: error(model(x)))(model)
    trainer.update(model, grads, value=value)


for _ in range(40):
    step(model, trainer)
assert error(model(x)) < 1e-6

from flax import linen
from flax.training.train_state import TrainState

dense = linen.Dense(1)


def loss(params):
    return error(dense.apply(params, x))


tx = rpropx.with_value(rpropx.irprop_plus(), loss)
train = TrainState.create(apply_fn=dense.apply, params=dense.init(jax.random.key(0), x), tx=tx)
for _ in range(100):
    train = train.apply_gradients(grads=jax.grad(loss)(train.params))
assert loss(train.params) < 1e-6

import equinox as eqx

net = eqx.nn.MLP(3, 1, width_size=8, depth=1, key=jax.random.key(0))
optimizer = rpropx.irprop_plus()
state = optimizer.init(eqx.filter(net, eqx.is_inexact_array))


@eqx.filter_jit
def step(net, state):
    value, grads = eqx.filter_value_and_grad(lambda net: error(jax.vmap(net)(x)))(net)
    updates, state = optimizer.update(grads, state, net, value=value)
    return eqx.apply_updates(net, updates), state


for _ in range(200):
    net, state = step(net, state)
assert error(jax.vmap(net)(x)) < 0.01

import optimistix

solver = optimistix.OptaxMinimiser(rpropx.irprop_plus(), rtol=0, atol=0)
solution = optimistix.minimise(lambda w, _: error(x @ w), solver, w, max_steps=100, throw=False)
assert error(x @ solution.value) < 1e-6

import numpyro
from numpyro.distributions import Normal
from numpyro.infer import SVI, Trace_ELBO, autoguide


def regression():
    weights = numpyro.sample("weights", Normal(0, 5).expand((3, 1)))
    numpyro.sample("y", Normal(x @ weights, 0.5), obs=y)


svi = SVI(regression, autoguide.AutoNormal(regression), rpropx.minibatch_rprop(), Trace_ELBO())
fit = svi.run(jax.random.key(0), 2000, progress_bar=False)
assert error(x @ fit.params["weights_auto_loc"]) < 0.01

from pathlib import Path

import orbax.checkpoint as ocp

optimizer = rpropx.accelerated_rprop()
state = optimizer.update(grads, optimizer.init(w), w, value=value)[1]

path = Path("checkpoint").absolute()
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(path, (w, state))
    checkpointer.wait_until_finished()
    w, state = checkpointer.restore(path, (w, optimizer.init(w)))
