"""Parameter trees, and the ways in which users call one update, ready to be timed."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import rpropx

OURS = ["rprop_minus", "rprop_plus", "irprop_minus", "irprop_plus", "irprop_plus_full"]
OURS += ["adpbp90a", "adpbp90b", "minibatch_rprop", "accelerated_rprop"]


def optimizers(bounds=None):
    peers = {
        "optax.rprop": optax.rprop(0.01),
        "optax.adam": optax.adam(0.01),
        "optax.sgd": optax.sgd(0.01),
        "scale_by_lbfgs": optax.chain(optax.scale_by_lbfgs(5), optax.scale(-0.01)),
    }
    return peers | {name: getattr(rpropx, name)(bounds=bounds) for name in OURS}


def mlp(width, depth):
    return [(width, width), (width,)] * depth


def transformer(width, depth, vocabulary):
    block = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    return [(vocabulary, width)] + (block + [(width,)] * 4) * depth


def convnet(channels):
    pairs = zip([3, *channels], channels)
    return [shape for a, b in pairs for shape in ((3, 3, a, b), (b,), (b,))]


MODEL = transformer(160, 3, 3001)  # It has 1.4 million parameters.


def size_of(shapes):
    return sum(int(np.prod(shape)) for shape in shapes)


def random_tree(shapes, dtype, seed):
    rng = np.random.default_rng(seed)

    def leaf(shape):
        return jnp.asarray(rng.standard_normal(shape, np.float32), dtype)

    return [leaf(shape) for shape in shapes]


def one_step(optimizer, clip=None):
    optimizer = optax.with_extra_args_support(optimizer)

    def step(params, state, grads, value):
        updates, state = optimizer.update(grads, state, params, value=value)
        params = optax.apply_updates(params, updates)
        return (jax.tree.map(lambda x: jnp.clip(x, *clip), params) if clip else params), state

    return step


def in_scan(step):
    def ten_steps(params, state, grads, value):
        def body(carry, t):
            shifted = jax.tree.map(
                lambda g, p: g + p, grads, carry[0]
            )  # so that nothing is hoisted
            return step(*carry, shifted, value - t), None

        return jax.lax.scan(body, (params, state), jnp.arange(10.0))[0]

    return ten_steps


donating = functools.partial(jax.jit, donate_argnums=(0, 1))
MODES = {
    "donated": donating,
    "jit": jax.jit,
    "eager": lambda step: step,
    "scan": lambda step: donating(in_scan(step)),
    "vmap": lambda step: donating(jax.vmap(step, (0, 0, 0, None))),
}


def stepping(optimizer, params, gradients, mode="donated", clip=None):
    """A function that makes one more call. Signs flip at random, and every fifth loss rises."""
    step = MODES[mode](one_step(optimizer, clip))
    params = jax.tree.map(jnp.copy, params)
    state = (jax.vmap(optimizer.init) if mode == "vmap" else optimizer.init)(params)
    carry, calls = jax.tree.map(jnp.copy, (params, state)), 0

    def call():
        nonlocal carry, calls
        calls += 1
        value = np.float32(-calls + 1.5 * (calls % 5 == 0))
        carry = jax.block_until_ready(step(*carry, gradients[calls % len(gradients)], value))

    return call


def torch_stepping(params, gradients):
    import torch

    tensors = [torch.tensor(np.asarray(x)) for x in params]
    gradients = [[torch.tensor(np.asarray(g)) for g in tree] for tree in gradients]
    optimizer, calls = torch.optim.Rprop(tensors, foreach=True), 0

    def call():
        nonlocal calls
        calls += 1
        for tensor, grad in zip(tensors, gradients[calls % len(gradients)]):
            tensor.grad = grad
        optimizer.step()

    return call


def median_seconds(calls, rounds=5, burst=5):
    """The median over rounds of each function's mean time. The functions take turns."""
    times = {name: [] for name in calls}
    for call in calls.values():
        call(), call()
    for _ in range(rounds):
        for name, call in calls.items():
            started = time.perf_counter()
            for _ in range(burst):
                call()
            times[name].append((time.perf_counter() - started) / burst)
    return {name: float(np.median(seconds)) for name, seconds in times.items()}
