"""The optimizers under test, and the loops that drive them."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rpropx


def variant(factory, *, needs_value, local, own_kernel=True, **settings):
    """`factory` with `settings` filled in, and with the traits that the shared suites ask about.

    Args:
        needs_value: Whether `update` refuses to run without the loss.
        local: Whether an update needs no communication between devices.
        own_kernel: False if another entry runs nearly the same code. Then this one gets only the
            first case of a `matrix`, and is left out of `KERNELS`.
    """

    def make(*args, **kwargs):
        return factory(*args, **settings | kwargs)

    # `optax.inject_hyperparams` reads the signature, and must leave the settings alone.
    arguments = inspect.signature(factory).parameters.values()
    make.__signature__ = inspect.Signature([x for x in arguments if x.name not in settings])
    make.__name__ = factory.__name__
    make.needs_value, make.local, make.own_kernel = needs_value, local, own_kernel
    return make


def adam(learning_rate=0.02):
    return optax.with_extra_args_support(optax.adam(learning_rate))


# An optimizer joins every shared suite through one line here. So does one with other settings.
OPTIMIZERS = {
    "rprop_minus": variant(rpropx.rprop_minus, needs_value=False, local=True, own_kernel=False),
    "rprop_plus": variant(rpropx.rprop_plus, needs_value=False, local=True, own_kernel=False),
    "irprop_minus": variant(rpropx.irprop_minus, needs_value=False, local=True, own_kernel=False),
    "irprop_plus": variant(rpropx.irprop_plus, needs_value=True, local=True),
    "irprop_plus_full": variant(rpropx.irprop_plus_full, needs_value=True, local=False),
    "adpbp90a": variant(rpropx.adpbp90a, needs_value=True, local=False, own_kernel=False),
    "adpbp90b": variant(rpropx.adpbp90b, needs_value=True, local=False),
    "accelerated_rprop": variant(rpropx.accelerated_rprop, needs_value=False, local=False),
    # On the small problems of these suites, the default has only the dense model. This one starts
    # with the limited-memory model, and hands over in the longer runs, as on larger problems.
    "accelerated_in_turn": variant(
        rpropx.accelerated_rprop, memory=5, dense=True, needs_value=False, local=False
    ),
    "minibatch_rprop": variant(rpropx.minibatch_rprop, needs_value=False, local=False),
}
# `accelerated_in_turn` runs this one's code first, so this one takes part only where it is named.
VARIANTS = OPTIMIZERS | {
    "accelerated_limited": variant(
        rpropx.accelerated_rprop, dense=False, needs_value=False, local=False
    ),
    # This is the control: a use that works with Adam has to work with the others.
    "adam": variant(adam, needs_value=False, local=True),
}
KERNELS = [name for name, make in OPTIMIZERS.items() if make.own_kernel]
WITH_ADAM = ["adam", *KERNELS]
NEED_VALUE = [name for name, make in OPTIMIZERS.items() if make.needs_value]
ACCELERATED = [name for name in VARIANTS if name.startswith("accelerated")]
ELEMENTWISE = ["rprop_minus", "rprop_plus", "irprop_minus", "irprop_plus"]
RPROPS = [*ELEMENTWISE, "irprop_plus_full"]
ADPBPS = ["adpbp90a", "adpbp90b"]
CLASSIC = RPROPS + ADPBPS

# Both models of `accelerated_rprop` together take longest to compile.
ONE_MODEL = [name for name in KERNELS if name != "accelerated_in_turn"]
# The kernels that compile in a fraction of a second, and so can take part in many quick tests.
LIGHT = [name for name in KERNELS if name not in ACCELERATED]

slow = pytest.mark.slow


def each(names=OPTIMIZERS, quick=(*CLASSIC, "accelerated_rprop", "minibatch_rprop")):
    """Run a test once for each optimizer's factory, passed as `make`.

    Those in `quick` belong to the quick tier, and the others to the slow one.
    """
    cases = [pytest.param(VARIANTS[n], id=n, marks=() if n in quick else slow) for n in names]
    return pytest.mark.parametrize("make", cases)


def matrix(arguments, cases, names=OPTIMIZERS, quick=(), in_every_case=ONE_MODEL):
    """Run a test for each optimizer in the first of `cases`, and for some `in_every_case`.

    So put the most demanding case first. Only that one is quick, for the optimizers in `quick`.
    `arguments` and `cases` are as in `pytest.mark.parametrize`, with the names in one string.
    """
    rows = [case if "," in arguments else (case,) for case in cases]
    cells = [
        pytest.param(
            OPTIMIZERS[name],
            *row,
            id="-".join([name, *map(str, row)]),
            marks=() if i == 0 and name in quick else slow,
        )
        for name in names
        for i, row in enumerate(rows if name in in_every_case else rows[:1])
    ]
    return pytest.mark.parametrize(f"make, {arguments}", cells)


def stepper(optimizer, loss):
    def step(params, state):
        value, grads = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(optax.tree.conj(grads), state, params, value=value)
        return optax.apply_updates(params, updates), state

    return step


def train(optimizer, loss, params, steps, state=None):
    """The last parameters, the last state, and the parameters after each step."""
    step = stepper(optimizer, loss)

    def body(carry, _):
        carry = step(*carry)
        return carry, carry[0]

    params = jax.tree.map(jnp.asarray, params)
    state = optimizer.init(params) if state is None else state
    (params, state), path = jax.lax.scan(body, (params, state), length=steps)
    return params, state, path


def feed(optimizer, params, grads, values=None):
    """Feed given gradients and values. Return the updates, parameters and states of each step."""

    def body(carry, inputs):
        params, state = carry
        updates, state = optimizer.update(inputs[0], state, params, value=inputs[1])
        params = optax.apply_updates(params, updates)
        return (params, state), (updates, params, state)

    if isinstance(grads, list):
        grads = jnp.array(grads, float)
    if values is None:
        values = -np.arange(len(jax.tree.leaves(grads)[0]))
    params = jax.tree.map(jnp.asarray, params)
    return jax.lax.scan(
        body, (params, optimizer.init(params)), (grads, jnp.asarray(values, float))
    )[1]


def start(dtype="float32"):
    return {"w": jnp.linspace(-1, 1, 12, dtype=dtype).reshape(4, 3), "b": jnp.full(4, 0.25, dtype)}


def bowl(params, centre=0.7):
    """A quadratic with its minimum, 0, where every coordinate is `centre`."""
    total = jnp.zeros((), float)
    for x in jax.tree.leaves(params):
        x = x.astype(complex if jnp.iscomplexobj(x) else float)
        weights = jnp.linspace(0.5, 2, x.size).reshape(x.shape)
        total += (weights * ((x.real - centre) ** 2 + x.imag**2)).sum()
    return total


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def is_finite(tree):
    return all(bool(jnp.isfinite(leaf).all()) for leaf in jax.tree.leaves(tree))
