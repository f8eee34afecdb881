"""States saved by earlier releases still open, and still mean the same.

Run this file to add the state of a new optimizer to data/states.json. It never changes an entry.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from support import OPTIMIZERS, rosenbrock, stepper, train

import rpropx

FILE = Path(__file__).parent / "data" / "states.json"
CASES = [f"{name} {bounds}" for name in OPTIMIZERS for bounds in ("free", "bounded")]


def set_up(case):
    name, bounds = case.split()
    # `accelerated_rprop` treats tiny problems differently from larger ones: cover both.
    large = case == "accelerated_rprop free"
    params = {"w": jnp.linspace(-1, 0.9, 132 if large else 6).reshape(-1, 4 if large else 2)}
    params |= {"b": jnp.zeros(2), "s": jnp.zeros(())}
    return getattr(rpropx, name)(0.1, bounds=(-1, 0.9) if bounds == "bounded" else None), params


def loss(params):
    return rosenbrock(ravel_pytree(params)[0]) / 100


def named_leaves(tree):
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}


def layout(tree):
    return {name: f"{x.dtype}{list(x.shape)}" for name, x in named_leaves(tree).items()}


@pytest.mark.parametrize("case", CASES)
def test_saved_state_opens_and_continues(case):
    saved = json.loads(FILE.read_text())[case]
    optimizer, params = set_up(case)
    fresh = params, optimizer.init(params)
    assert layout(fresh) == saved["layout"]
    leaves = [
        np.array(saved["leaves"][name], x.dtype).reshape(x.shape)
        for name, x in named_leaves(fresh).items()
    ]
    params, _ = stepper(optimizer, loss)(*jax.tree.structure(fresh).unflatten(leaves))
    np.testing.assert_allclose(ravel_pytree(params)[0], saved["next"], rtol=1e-3, atol=1e-4)


def test_shapes_of_the_accelerated_state_for_large_trees():
    shapes = [(300, 70), (3, 3, 64, 64), (5000, 8), (2000,), (100,), ()]
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    for tree, expected in [
        (params, [[13, 16], [3, 3, 16, 16], [1, 8], [2], [16]]),
        (params[3:], [[8], [16]]),
    ]:
        model = jax.eval_shape(rpropx.accelerated_rprop().init, tree).model
        assert [[b.vectors.shape[1] for b in p.bases] for p in model.preconditioners] == expected


if __name__ == "__main__":
    entries = json.loads(FILE.read_text()) if FILE.exists() else {}
    for case in set(CASES) - set(entries):
        optimizer, params = set_up(case)
        run = train(optimizer, loss, params, 130 if "minibatch" in case else 14)[:2]
        entries[case] = {
            "layout": layout(run),
            "leaves": {name: x.ravel().tolist() for name, x in named_leaves(run).items()},
            "next": ravel_pytree(stepper(optimizer, loss)(*run)[0])[0].tolist(),
        }
    lines = [f"{json.dumps(case)}: {json.dumps(entries[case])}" for case in sorted(entries)]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
