"""Count the fits of NIST's data sets that are right to four digits, in any units.

Each data set has two starts. Draw 0 keeps the given units. Each later draw multiplies the unit of
every parameter by its own random factor from 1e-8 to 1e8. Ours is `minimize` at its defaults. The
peers get as many evaluations as it may use, and are judged at their best point. Use float64.
"""

import zlib

import jax
import numpy as np
import runs
import table
from cache import cached
from peers import scipy_solvers
from problems import nist

import rpropx

DIGITS = 4
BUDGET = 10_000
DECADES = 8
PEERS = {"BFGS": scipy_solvers.bfgs, "L-BFGS-B": scipy_solvers.lbfgsb}
OURS = "minimize"


class Fits:
    """The fits of one data set. The units are an argument of the loss, so it compiles only once."""

    def __init__(self, dataset):
        self.dataset = dataset
        self._evaluate = jax.jit(jax.value_and_grad(self.loss))

    def loss(self, x, units):
        return self.dataset.loss(x * units)

    def cases(self, draw):
        """For each start, that start in the draw's units, and those units."""
        rng = np.random.default_rng([draw, zlib.crc32(self.dataset.name.encode())])
        for start in self.dataset.starts:
            units = 10 ** rng.uniform(-DECADES, DECADES, len(start))
            units = units if draw else np.ones(len(start))
            yield start / units, units

    def digits(self, x, units):
        return nist.digits(x * units, self.dataset.certified)

    def our_digits(self, draw, **settings):
        """The right digits from each start. `settings` go to `minimize`."""
        return [
            self.digits(rpropx.minimize(self.loss, start, args=(units,), **settings).params, units)
            for start, units in self.cases(draw)
        ]

    def peer_digits(self, draw, cache=None):
        """The right digits from each start, by peer."""

        def fit(solver, start, units):
            found = runs.trace(solver, lambda x: self._evaluate(x, units), start, BUDGET)
            return self.digits(found.best_point, units)

        def compute():
            return {
                peer: [fit(solver, start, units) for start, units in self.cases(draw)]
                for peer, solver in PEERS.items()
            }

        return cached(cache, f"nist/{self.dataset.name}/{draw}", compute)


def report(datasets, draws, *, cache, peers_only):
    contenders = [*PEERS] if peers_only else [OURS, *PEERS]
    wrong = [{contender: [] for contender in contenders} for _ in range(draws + 1)]
    for name, dataset in datasets.items():
        fits = Fits(dataset)
        for draw in range(draws + 1):
            ours = {} if peers_only else {OURS: fits.our_digits(draw)}
            for contender, digits in (ours | fits.peer_digits(draw, cache)).items():
                starts = [start for start, right in enumerate(digits, 1) if right < DIGITS]
                wrong[draw][contender] += [f"{name} from start {start}" for start in starts]
        jax.clear_caches()

    total = sum(len(dataset.starts) for dataset in datasets.values())
    labels = ["Given units", *(f"Random units, draw {draw + 1}" for draw in range(draws))]
    print(table.header(f"NIST: fits right to {DIGITS} digits, of {total}", *contenders))
    for label, misses in zip(labels, wrong):
        print(table.row(label, *(total - len(misses[contender]) for contender in contenders)))
    print()
    for label, misses in zip(labels, wrong):
        if misses.get(OURS):
            print(f"- {label}: `minimize` misses {', '.join(misses[OURS])}.")
    print(flush=True)
