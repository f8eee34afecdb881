"""The limited-memory model of accelerated_reference.py, for one block with a full basis.

It is L-BFGS, preconditioned by Rprop's step sizes along learned directions. Inside this file a step
is divided by `units`, which are the first step sizes, and a gradient is multiplied by them.
"""

import numpy as np
from accelerated_reference_dense import EPS, bfgs, largest

MEMORY, WILD, MOST_ROUNDING = 5, 1e6, 0.01
ETA_MINUS, ETA_PLUS = 0.8, 1.25
SQUARE_DECAY, DAMPING = 0.8, 1e-5
FIRST_REFRESH, WAIT_SHARE, LONGEST_WAIT = 4, 0.25, 10
COVARIANCE_DECAY, RIDGE, LEAST_RIDGE = 0.4, 3e-3, 1e-5
QUIET, UNEVEN_DEVIATION, UNEVEN_OUTLIER, FEW, SEPARABLE = 2.0, 1.25, 1e3, 8, EPS**-0.75
TOLERATED, UNIT_FACTORS = (0.3, 3.0), (0.1, 3.0)


class Limited:
    def __init__(self, units, memory, seen):
        self.units, self.memory, self.seen = units, memory or MEMORY, seen
        self.basis, self.covariance = np.eye(units.size), np.zeros((units.size, units.size))
        # Along each direction: Rprop's step size, the mean square of the gradient over its largest
        # entry, and the accepted gradient.
        self.sizes, self.squares = np.ones_like(units), np.zeros_like(units)
        self.turned_grad = np.zeros_like(units)
        self.pairs = []  # It holds (s, y), from the oldest on.
        self.unpaired = []  # It holds the last y if that found no upward curvature.
        self.gain, self.length, self.has_minimum, self.steepest = 1.0, 1.0, False, 0.0
        self.next_refresh, self.is_uneven = FIRST_REFRESH, False

    def learn(self, trial, origin, evaluations):
        refreshes = trial.finite and evaluations >= self.next_refresh
        if refreshes and (evaluations == FIRST_REFRESH or self.is_uneven):
            self.balance()

        # 1. Remember the step s and the change y of the gradient. The oldest pair makes room first.
        s = trial.step / self.units
        y = trial.free * (trial.grad - trial.old_grad) * self.units
        is_tame = trial.accepted or trial.slope <= WILD * abs(trial.old_slope)
        curved = trial.comparable and is_tame and s @ y > 0
        if len(self.pairs) == self.memory:
            self.seen.add("pair forgotten")
            _, oldest_change = self.pairs.pop(0)
            self.unpaired = [oldest_change]
        if curved:
            self.pairs.append((s, trial.curvature_correction * y))
            self.unpaired = []
        elif trial.comparable and is_tame:
            self.seen.add("no upward curvature")
            self.unpaired = [y]
        self.has_minimum = curved if trial.comparable else bool(self.pairs)

        # 2. From time to time, turn the basis.
        if refreshes:
            self.refresh()
            wait = int(np.clip(WAIT_SHARE * evaluations, 1, LONGEST_WAIT))
            self.next_refresh = evaluations + wait
        if refreshes or trial.drifts:
            self.turned_grad = self.basis.T @ (trial.free * trial.old_grad * self.units)

        # 3. Adapt the step sizes along its directions.
        grad = origin.free * trial.grad * self.units
        turned = self.basis.T @ grad
        if trial.accepted:
            self.steepest = max(self.steepest, largest(grad))
        if trial.comparable:
            rounding = min(EPS * self.steepest, MOST_ROUNDING * largest(grad))
            agreement = np.sign(turned) * np.sign(self.turned_grad)
            self.sizes[(agreement > 0) & (np.abs(turned) > rounding)] *= ETA_PLUS
            self.sizes[agreement < 0] *= ETA_MINUS
        if trial.finite:
            squares = (turned / (largest(grad) or 1)) ** 2
            self.squares = SQUARE_DECAY * self.squares + (1 - SQUARE_DECAY) * squares

        # 4. The gain s·y / y·Py makes the preconditioner P fit the new pair, as in L-BFGS.
        if curved:
            spread = self.diagonal() @ (turned - self.turned_grad) ** 2
            self.gain = s @ y / spread / trial.curvature_correction
        if trial.accepted:
            self.turned_grad = turned

    def balance(self):
        """On an uneven problem, bring the sizes of the coordinates' y closer together."""
        changes = [y for _, y in self.pairs] + self.unpaired
        sizes = np.sqrt(
            sum((y**2 / (y @ y) for y in changes if y.any()), np.zeros_like(self.units))
        )
        counted = sizes > 0
        if not counted.any():
            return
        logs = np.log(sizes[counted])
        not_quiet = logs > logs.mean() - QUIET
        logs -= logs[not_quiet].mean()
        self.is_uneven |= logs[not_quiet].std() > UNEVEN_DEVIATION
        self.is_uneven |= np.sum(logs > np.log(UNEVEN_OUTLIER)) > FEW
        self.is_uneven |= logs.max() > np.log(SEPARABLE) or logs.min() < -np.log(UNEVEN_OUTLIER)
        if self.is_uneven:
            self.seen.add("balanced")
            factors = np.ones_like(sizes)
            factors[counted] = np.clip(
                np.clip(np.exp(logs), *TOLERATED) / np.exp(logs), *UNIT_FACTORS
            )
            self.units = self.units * factors
            self.pairs = [(s / factors, y * factors) for s, y in self.pairs]
            self.unpaired = [y * factors for y in self.unpaired]

    def refresh(self):
        """One step of subspace iteration towards the eigenvectors of the covariance of the y."""
        self.seen.add("refreshed")
        self.covariance *= COVARIANCE_DECAY
        for y in [y for _, y in self.pairs] + self.unpaired:
            if y.any():
                self.covariance += np.outer(y, y) / (y @ y)
        old, image = self.basis, self.covariance @ self.basis
        strongest_first = np.argsort(-np.diag(old.T @ image), kind="stable")
        # The ridge keeps a direction in place while the covariance says nothing about it.
        image /= largest(image) or 1
        image += (RIDGE * np.abs(image).max(axis=0) + LEAST_RIDGE) * old
        self.basis, _ = np.linalg.qr(image[:, strongest_first])

        # Each new direction inherits from the old ones that it overlaps.
        overlap = (self.basis.T @ old) ** 2
        self.sizes, self.squares = np.exp(overlap @ np.log(self.sizes)), overlap @ self.squares

    def diagonal(self):
        return self.sizes / np.sqrt(self.squares + DAMPING**2)

    def preconditioner(self):
        return self.gain * self.basis @ np.diag(self.diagonal()) @ self.basis.T

    def propose(self, trial, origin):
        """The next step from the accepted point, by the two-loop recursion."""
        vector, alphas = origin.free * origin.grad * self.units, []
        for s, y in reversed(self.pairs):
            alphas.insert(0, s @ vector / (s @ y))
            vector = vector - alphas[0] * y
        vector = origin.free * (self.preconditioner() @ (origin.free * vector))
        for (s, y), alpha in zip(self.pairs, alphas):
            vector = vector + (alpha - y @ vector / (s @ y)) * s
        newton = -vector * origin.free

        if trial.loss_changed:  # A step may be as long as the first one again.
            self.length = max(self.length, 1)
        radius = self.length * trial.trust
        if not newton.any():
            self.length = min(self.length, radius)
            return newton
        # Without a minimum of the model, the step goes as far as it is trusted.
        self.length = min(largest(newton), radius) if self.has_minimum else radius
        return self.length * newton / largest(newton) * self.units

    def inverse_hessian(self):
        """The whole model as a matrix, in the user's units."""
        matrix = self.preconditioner()
        for s, y in self.pairs:
            matrix = bfgs(matrix, s, y)
        return matrix * np.outer(self.units, self.units)
