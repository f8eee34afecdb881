"""Jitted, donated `update` + `apply_updates` in float32, beside the peers in the same run.

Ours is the geometric mean of the four elementwise Rprops, which are nearly the same code. PyTorch
takes part if it is installed, in its faster `foreach` form.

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
ELEMENTWISE = steps.OURS[:4]


def main():
    print(table.machine(), "\n")
    has_torch = importlib.util.find_spec("torch") is not None
    peers = ["optax.rprop", *["torch"] * has_torch]
    speeds = (f"Speed over {peer}" for peer in peers)
    print(table.header("Tree", "Millions of parameters", "Ours, ms", *speeds))
    rows, optimizers = [], steps.optimizers()
    for title, shapes in TREES.items():
        params, *gradients = (steps.random_tree(shapes, "float32", seed) for seed in range(4))
        calls = {
            name: steps.stepping(optimizers[name], params, gradients)
            for name in ["optax.rprop", *ELEMENTWISE]
        }
        if has_torch:
            calls["torch"] = steps.torch_stepping(params, gradients)
        seconds = steps.median_seconds(calls, rounds=5, burst=3)
        ours = table.geometric_mean([seconds[name] for name in ELEMENTWISE])
        rows.append([seconds[peer] / ours for peer in peers])
        print(table.row(title, f"{steps.size_of(shapes) / 1e6:.1f}", 1e3 * ours, *rows[-1]))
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
