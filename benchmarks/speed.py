"""Time every optimizer through every interface, beside its peers.

Run: python benchmarks/speed.py [updates flax resources compile scaling minimize]
"""

import argparse
import importlib.util
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import minimize_speed
import optax
import steps
import table
from flax import nnx

PEERS = ["optax.adam", "optax.sgd", "scale_by_lbfgs"]
MODEL = steps.transformer(160, 3, 3001)
LEAVES = [(50 + i % 7,) for i in range(1000)]

# title, shapes, dtype, mode, bounds
CELLS = [
    ("10 in one leaf", [(10,)], "float32", "donated", None),
    ("30k in one leaf", [(173, 181)], "float32", "donated", None),
    ("1.4M model", MODEL, "float32", "donated", None),
    ("10M in one leaf", [(3001, 3331)], "float32", "donated", None),
    ("100M in one leaf", [(10_000, 10_000)], "float32", "donated", None),
    ("1,000 small leaves", LEAVES, "float32", "donated", None),
    ("1.4M model, not donated", MODEL, "float32", "jit", None),
    ("1.4M model, eager", MODEL, "float32", "eager", None),
    ("1.4M model, in scan", MODEL, "float32", "scan", None),
    ("vmap, 1,000 × 30", [(1000, 30)], "float32", "vmap", None),
    ("1.4M model, bounds", MODEL, "float32", "donated", (-2, 2)),
    ("1.4M model, bfloat16", MODEL, "bfloat16", "donated", None),
    ("1.4M model, complex", MODEL, "complex64", "donated", None),
]


def updates():
    print(
        "Speed of one update over `optax.rprop` (over Adam for complex numbers, which it lacks).\n"
    )
    torches = {"torch": False, "torch foreach": True} if importlib.util.find_spec("torch") else {}
    columns = [*steps.OURS, *PEERS, *torches]
    print(table.header("Cell", "reference, ms", *columns))
    for title, shapes, dtype, mode, bounds in CELLS:
        params, *gradients = (steps.random_tree(shapes, dtype, seed) for seed in range(3))
        optimizers, huge = steps.optimizers(bounds), steps.size_of(shapes) > 5e7
        reference = "optax.adam" if dtype == "complex64" else "optax.rprop"

        def call(name, cell=(params, gradients, mode), optimizers=optimizers, bounds=bounds):
            if name in torches:
                return steps.torch_stepping(*cell[:2], torches[name])
            return steps.stepping(optimizers[name], *cell, None if name in steps.OURS else bounds)

        plain = (dtype, mode, bounds) == ("float32", "donated", None)
        names = [name for name in columns if plain or name not in torches]
        if huge:  # One at a time, and without those whose state would not fit in 24 GB.
            groups = [[n] for n in names if n not in ("accelerated_rprop", "scale_by_lbfgs")]
        else:
            groups = [[n for n in names if shapes is not LEAVES or n != "scale_by_lbfgs"]]
        ratios, peer = {}, call(reference)
        for group in groups:
            calls = {"reference": peer} | {name: call(name) for name in group}
            seconds = steps.median_seconds(calls, *((2, 1) if huge else (3, 5)))
            ratios |= {name: seconds["reference"] / seconds[name] for name in group}
            del calls
        cells = [ratios.get(name, "–") for name in columns]
        print(table.row(title, f"{1e3 * seconds['reference']:.3g}", *cells), flush=True)
        jax.clear_caches()


def flax():
    print(
        "Speed of a whole Flax NNX training step (670k parameters, 64 rows) over `optax.rprop`.\n"
    )
    x = jax.random.normal(jax.random.key(0), (64, 784))

    def stepping(optimizer):
        rngs = nnx.Rngs(0)
        layers = [nnx.Linear(a, b, rngs=rngs) for a, b in [(784, 512), (512, 512), (512, 10)]]
        model = nnx.Sequential(layers[0], jnp.tanh, layers[1], jnp.tanh, layers[2])
        trainer = nnx.Optimizer(model, optax.with_extra_args_support(optimizer), wrt=nnx.Param)
        graph, state = nnx.split((model, trainer))
        state = jax.tree.map(jnp.copy, state)

        @jax.jit(donate_argnums=0)
        def step(state):
            model, trainer = nnx.merge(graph, state)
            value, grads = nnx.value_and_grad(lambda m: ((m(x) - x[:, :10] ** 2) ** 2).mean())(
                model
            )
            trainer.update(model, grads, value=value)
            return nnx.state((model, trainer))

        def call():
            nonlocal state
            state = jax.block_until_ready(step(state))

        return call

    seconds = steps.median_seconds({n: stepping(o) for n, o in steps.optimizers().items()})
    print(table.header(*seconds))
    print(table.row(*(seconds["optax.rprop"] / s for s in seconds.values())))


def lowered(optimizer, shapes):
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    state = jax.eval_shape(optimizer.init, params)
    return steps.donating(steps.one_step(optimizer)).lower(params, state, params, 1.0)


def resources():
    program = (
        "import optax, time; t = time.perf_counter(); import rpropx; print(time.perf_counter() - t)"
    )
    seconds = float(subprocess.check_output([sys.executable, "-c", program]))
    print(f"`import rpropx` takes {1e3 * seconds:.0f} ms after Optax. On the 1.4M model:\n")
    print(table.header("Optimizer", "state, B/parameter", "temporary, B/parameter", "init, ms"))
    params, size = steps.random_tree(MODEL, "float32", 0), steps.size_of(MODEL)
    optimizers = steps.optimizers()
    inits = {n: lambda o=o: jax.block_until_ready(o.init(params)) for n, o in optimizers.items()}
    for name, seconds in steps.median_seconds(inits, 3, 1).items():
        state = sum(x.nbytes for x in jax.tree.leaves(optimizers[name].init(params)))
        temporary = lowered(optimizers[name], MODEL).compile().memory_analysis().temp_size_in_bytes
        print(table.row(name, state / size, temporary / size, 1e3 * seconds))


def compile_seconds(optimizer, shapes):
    jax.clear_caches()
    started = time.perf_counter()
    lowered(optimizer, shapes).compile()
    return time.perf_counter() - started


def compile():
    shapes = steps.transformer(64, 25, 1000)
    print(f"Seconds to trace and compile one update for {len(shapes)} leaves.\n")
    optimizers = {n: o for n, o in steps.optimizers().items() if n not in PEERS[1:]}
    seconds = {name: compile_seconds(optimizer, shapes) for name, optimizer in optimizers.items()}
    print(table.header(*seconds))
    print(table.row(*seconds.values()))


def scaling():
    print("Time of an update after ten times the parameters or leaves, over the time before.\n")
    names = ["optax.rprop", "irprop_plus", "adpbp90b", "minibatch_rprop", "accelerated_rprop"]
    print(table.header("Growth", *names))
    for title, trees in {
        "1M to 10M parameters": ([(1000, 1000)], [(3162, 3162)]),
        "3 to 30 leaves": ([(100, 100)] * 3, [(100, 100)] * 30),
    }.items():
        data = [
            [steps.random_tree(shapes, "float32", seed) for seed in range(3)] for shapes in trees
        ]
        cells = []
        for name in names:
            calls = [
                steps.stepping(steps.optimizers()[name], p, gradients) for p, *gradients in data
            ]
            small, large = steps.median_seconds(dict(enumerate(calls)), 3).values()
            cells.append(f"{large / small:.1f} ({1e3 * small:.3g} to {1e3 * large:.3g} ms)")
        print(table.row(title, *cells))


def main():
    sections = {f.__name__: f for f in (updates, flax, resources, compile, scaling)}
    sections["minimize"] = minimize_speed.main
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(sections))
    print(table.machine())
    for name in parser.parse_args().sections:
        print(f"\n## {name}\n", flush=True)
        sections[name]()


if __name__ == "__main__":
    main()
