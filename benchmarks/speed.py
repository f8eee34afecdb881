"""Time every optimizer through every interface, beside its peers.

Each section prints its tables, and returns its headline speeds for the figure.

Run: python benchmarks/speed.py [updates accelerated flax resources compile scaling minimize]
"""

import argparse
import subprocess
import sys
import time
from typing import NamedTuple

import accelerated_speed
import jax
import jax.numpy as jnp
import minimize_speed
import optax
import speed_figure
import steps
import table
from flax import nnx

MODEL = steps.MODEL
LEAVES = [(50 + i % 7,) for i in range(1000)]
ELEMENTWISE = ["rprop_minus", "rprop_plus", "irprop_minus", "irprop_plus"]
OTHERS = ["irprop_plus_full", "adpbp90a", "adpbp90b"]


class Cell(NamedTuple):
    """A way to call an update. With `bounds`, the peers are followed by a clip."""

    shapes: list[tuple[int, ...]]
    dtype: str = "float32"
    mode: str = "donated"
    bounds: tuple[float, float] | None = None


CELLS = {
    "10 in one leaf": Cell([(10,)]),
    "30k in one leaf": Cell([(173, 181)]),
    "1.4M model": Cell(MODEL),
    "10M in one leaf": Cell([(3001, 3331)]),
    "1,000 small leaves": Cell(LEAVES),
    "1.4M model, not donated": Cell(MODEL, mode="jit"),
    "1.4M model, eager": Cell(MODEL, mode="eager"),
    "1.4M model, ten steps in scan": Cell(MODEL, mode="scan"),
    "vmap, 1,000 × 30": Cell([(1000, 30)], mode="vmap"),
    "1.4M model, bounds": Cell(MODEL, bounds=(-2, 2)),
    "1.4M model, bfloat16": Cell(MODEL, dtype="bfloat16"),
}


def update_seconds(cell, names):
    params, *gradients = (steps.random_tree(cell.shapes, cell.dtype, seed) for seed in range(3))
    optimizers = steps.optimizers(cell.bounds)

    def call(name):
        clip = None if name in steps.OURS else cell.bounds
        return steps.stepping(optimizers[name], params, gradients, cell.mode, clip)

    return steps.median_seconds({name: call(name) for name in names}, rounds=7, burst=8)


def updates():
    print(table.header("Parameters and call", "`optax.rprop`, ms", "Four Rprops, speed over it"))
    elementwise = {}
    for title, cell in CELLS.items():
        peer, *ours = update_seconds(cell, ["optax.rprop", *ELEMENTWISE]).values()
        elementwise[title] = peer / table.geometric_mean(ours)
        print(table.row(title, f"{1e3 * peer:.3g}", elementwise[title]), flush=True)
        jax.clear_caches()

    print("\n" + table.header("Speed over Adam", "Adam, ms", *OTHERS))
    others = {}
    for title in ["10 in one leaf", "30k in one leaf", "1.4M model", "10M in one leaf"]:
        peer, *ours = update_seconds(CELLS[title], ["optax.adam", *OTHERS]).values()
        others[title] = peer / table.geometric_mean(ours)
        print(table.row(title, f"{1e3 * peer:.3g}", *(peer / own for own in ours)), flush=True)
    return {
        "Elementwise update, 10M parameters (optax.rprop)": elementwise["10M in one leaf"],
        "Elementwise update, 1.4M (optax.rprop)": elementwise["1.4M model"],
        "Elementwise update, 10 (optax.rprop)": elementwise["10 in one leaf"],
        "Backtracking update, 1.4M (Adam)": others["1.4M model"],
    }


def flax():
    print("A whole Flax NNX training step, with 670k parameters and 64 rows.\n")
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

    seconds = steps.median_seconds({name: stepping(o) for name, o in one_of_each().items()})
    print(table.header("Optimizer", "ms"))
    for name, own in seconds.items():
        print(table.row(name, 1e3 * own))
    return {}


def one_of_each():
    """The optimizers, without those that run nearly the code of another."""
    alike = ["rprop_minus", "rprop_plus", "irprop_minus", "adpbp90a", "optax.sgd"]
    return {name: optimizer for name, optimizer in steps.optimizers().items() if name not in alike}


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
    optimizers = one_of_each()
    inits = {n: lambda o=o: jax.block_until_ready(o.init(params)) for n, o in optimizers.items()}
    for name, seconds in steps.median_seconds(inits, 3, 1).items():
        state = sum(x.nbytes for x in jax.tree.leaves(optimizers[name].init(params)))
        temporary = lowered(optimizers[name], MODEL).compile().memory_analysis().temp_size_in_bytes
        print(table.row(name, state / size, temporary / size, 1e3 * seconds))
    return {}


def compile_seconds(optimizer, shapes):
    jax.clear_caches()
    started = time.perf_counter()
    lowered(optimizer, shapes).compile()
    return time.perf_counter() - started


def compile():
    shapes = steps.transformer(64, 15, 1000)
    print(f"Tracing and compiling one update for {len(shapes)} leaves.\n")
    print(table.header("Optimizer", "seconds"))
    seconds = {}
    for name, optimizer in one_of_each().items():
        seconds[name] = compile_seconds(optimizer, shapes)
        print(table.row(name, seconds[name]), flush=True)
    speed = seconds["scale_by_lbfgs"] / seconds["accelerated_rprop"]
    return {f"Compiling accelerated_rprop, {len(shapes)} leaves (scale_by_lbfgs)": speed}


def scaling():
    print("Time of an update after ten times the parameters or leaves, over the time before.\n")
    names = ["optax.rprop", "irprop_plus", "minibatch_rprop", "accelerated_rprop"]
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
            cells.append(f"{large / small:.1f}")
        print(table.row(title, *cells))
    return {}


def main():
    sections = {"updates": updates, "accelerated": accelerated_speed.main}
    sections |= {section.__name__: section for section in (flax, resources, compile, scaling)}
    sections["minimize"] = minimize_speed.main
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(sections))
    parser.add_argument("--plot", help="a file for the figure of the headline speeds")
    arguments, speeds = parser.parse_args(), {}
    print(table.machine())
    for name in arguments.sections:
        print(f"\n## {name}\n", flush=True)
        speeds |= sections[name]()
    if arguments.plot:
        speed_figure.save(speeds, arguments.plot)


if __name__ == "__main__":
    main()
