"""Jitted, donated `update` + `apply_updates` in float32: speed over `optax.rprop` in the same run.

Run: python benchmarks/update_speed.py
"""

import importlib.util

import jax
import steps
import table

TREES = {
    "vector": [(2**20,)],
    "odd vector": [(1_500_007,)],
    "odd matrix": [(2001, 1999)],
    "long odd vector": [(12_000_017,)],
    "square": [(4096, 4096)],
    "MLP": steps.mlp(512, 5),
    "convolutional net": steps.convnet([64, 128, 128, 256, 256, 512, 512]),
    "small transformer": steps.transformer(256, 4, 8191),
    "transformer": steps.transformer(384, 6, 24_001),
}
NAMES = [*steps.OURS[:4], "optax.sgd"]


def main():
    print(table.machine(), "\n")
    torches = {"torch": False, "torch foreach": True} if importlib.util.find_spec("torch") else {}
    print(table.header("Tree", "parameters", "optax.rprop, ms", *NAMES, *torches))
    rows = []
    for name, shapes in TREES.items():
        params, *gradients = (steps.random_tree(shapes, "float32", seed) for seed in range(4))
        optimizers = steps.optimizers()
        calls = {
            n: steps.stepping(optimizers[n], params, gradients) for n in ["optax.rprop", *NAMES]
        }
        calls |= {n: steps.torch_stepping(params, gradients, each) for n, each in torches.items()}
        peer, *seconds = steps.median_seconds(calls, rounds=7).values()
        rows.append([peer / s for s in seconds])
        print(table.row(name, f"{steps.size_of(shapes):,}", 1e3 * peer, *rows[-1]), flush=True)
    print(table.row("**geometric mean**", "", "", *table.geometric_mean(rows)))
    if jax.default_backend() != "cpu":
        bandwidth()


def bandwidth():
    """An accelerator is bound by memory traffic: 20 bytes per parameter, against 8 for a copy."""
    params, *gradients = (steps.random_tree([(10**8,)], "float32", seed) for seed in range(3))
    copy = jax.jit(lambda x: x + 1)
    seconds = steps.median_seconds(
        {
            "copy": lambda: copy(params[0]).block_until_ready(),
            "update": steps.stepping(steps.optimizers()["irprop_plus"], params, gradients),
        }
    )
    share = (20 / seconds["update"]) / (8 / seconds["copy"])
    print(f"\nirprop_plus reaches {share:.0%} of the copy bandwidth.")


if __name__ == "__main__":
    main()
