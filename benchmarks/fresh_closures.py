"""The memory of a process that calls `minimize` with a new closure over a new array each time.

Each call traces and loads a program of its own. The arrays hold the same numbers, so setting
JAX_COMPILATION_CACHE_DIR and JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0 shortens the wait.

Run: python benchmarks/fresh_closures.py [CALLS]
"""

import gc
import sys

import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import psutil
import table

import rpropx

ROWS = 250_000  # Each closure holds 1 MB.
REPORTS = 5


def fit():
    data = jnp.float32(np.random.default_rng(0).normal(3, 1, ROWS))
    # The cache does not depend on the optimizer, and this one is the quickest to compile.
    result = rpropx.minimize(lambda x: ((x - data) ** 2).mean(), 0.0, optimizer=optax.sgd(0.4))
    assert result.success and abs(result.params - 3) < 0.02


def main(calls=500):
    print(table.machine(), "\n")
    print(table.header("Calls", "Resident MB", "Live programs"))
    for done in range(1, calls + 1):
        fit()
        if done % max(1, calls // REPORTS) == 0:
            gc.collect()
            programs = len(jax.extend.backend.get_backend().live_executables())
            print(table.row(done, psutil.Process().memory_info().rss >> 20, programs), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
