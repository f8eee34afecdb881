"""`minibatch_rprop` for one array in plain NumPy, numbered as in docs/minibatch.md.

It keeps the fast iterate, its average and whole basis matrices, where the library keeps an offset
and low-rank factors. It knows nothing of bounds, NaN or half precision.
"""

import numpy as np


def along(matrix, x, axis):
    return np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)


class AxisBasis:
    def __init__(self, length, rank):
        self.rank, self.is_partial, self.has_turned = rank, rank < length, False
        self.matrix, self.sketch = np.eye(length), np.zeros((length, rank))

    def observe(self, grad, axis):
        rows = np.moveaxis(grad, axis, 0).reshape(len(self.matrix), -1) / np.abs(grad).max()
        self.sketch += rows @ rows.T @ self.matrix[:, : self.rank]

    def turn(self):
        """One step of subspace iteration. Returns the map from old mean squares to new ones."""
        length, rank = self.sketch.shape
        old = probes = self.matrix[:, :rank]
        angles = np.pi * np.outer(np.arange(length) + 0.5, np.arange(rank) + 0.5) / length
        waves = np.sqrt(2 / length) * np.cos(angles)
        if self.is_partial and not self.has_turned:
            probes = waves
        image = self.sketch / np.abs(self.sketch).max()
        image += (3e-3 * np.abs(image).max(0) + 1e-5) * probes + self.is_partial * 1e-10 * waves
        new = np.linalg.qr(image[:, np.argsort(-(self.sketch * probes).sum(0))])[0]
        self.sketch, self.has_turned = 0.7 * self.sketch @ probes.T @ new, True

        inheritance = np.eye(length)
        inheritance[:rank, :rank] = overlap = (new.T @ old) ** 2
        if self.is_partial:
            inheritance[:rank, rank:] = (1 - overlap.sum(1, keepdims=True)) / (length - rank)
            moved = np.eye(length, rank) - new
            new = np.eye(length) - moved @ np.linalg.inv(moved[:rank].T) @ moved.T
        self.matrix = new
        return inheritance


class Reference:
    def __init__(self, params, ranks, learning_rate=0.02, weight_decay=0.0):
        self.params = self.fast = self.average = self.window_origin = params
        self.bases = {axis: AxisBasis(params.shape[axis], rank) for axis, rank in ranks.items()}
        self.weight_decay, self.t, self.window_start = weight_decay, 0, 0
        self.rms, self.last_movement = np.zeros_like(params), np.zeros_like(params)
        self.first_norm, self.peak = np.linalg.norm(params), 0
        lowest = learning_rate / 5 if params.ndim > 1 else learning_rate
        self.sizes = np.full_like(params, np.clip(self.limit(), lowest, learning_rate))

    def step(self, grad):
        if self.t - self.window_start >= 70 + 0.03 * self.t:
            self.end_window()
        self.t += 1
        direction = self.direction(grad)
        self.peak = max(self.peak, np.abs(direction).max())
        # 3. The fast iterate.
        sizes = min(self.t / 20, 1) * self.sizes
        self.fast = self.fast - sizes * (direction + self.weight_decay * self.params)
        # 4. The average and the parameters.
        self.average = self.average + 8 / (self.t + 7) * (self.fast - self.average)
        self.params = 0.9 * self.average + 0.1 * self.fast
        self.learn_bases(grad)
        return self.params

    def direction(self, grad):
        # 1. Into the bases.
        for axis, basis in self.bases.items():
            grad = along(basis.matrix.T, grad, axis)
        # 2. Over the RMS, and out of the bases.
        rms = np.where(self.rms > 0, self.rms, np.abs(grad))
        size = np.minimum(np.abs(grad), 10 * rms)
        weight = (1 + 3 / (1 + self.t / 1000)) / (self.t + 4)
        self.rms = np.maximum(np.sqrt((1 - weight) * rms**2 + weight * size**2), size / 5)
        damping = 1e-5 * self.rms.max() if self.bases else 0
        clipped = np.clip(grad, -5 * self.rms, 5 * self.rms)
        direction = clipped / np.where(self.rms > 0, self.rms + damping, 1)
        for axis, basis in self.bases.items():
            direction = along(basis.matrix, direction, axis)
        return direction

    def learn_bases(self, grad):
        # 5. The covariances, and at square numbers their eigenvectors.
        for axis, basis in self.bases.items():
            basis.observe(grad, axis)
        if self.bases and np.sqrt(self.t).is_integer():
            squares = self.rms**2
            for axis, basis in self.bases.items():
                squares = along(basis.turn(), squares, axis)
            self.rms = np.sqrt(np.maximum(squares, (1e-5 * self.rms.max()) ** 2))

    def end_window(self):
        movement = self.fast - self.window_origin
        # 6. The sign rule.
        agreement = np.sign(movement) * np.sign(self.last_movement)
        own = np.log(np.select([agreement > 0, agreement < 0], [1.3, 0.75], 1))
        factor = np.where(movement != 0, np.exp(0.3 * own + 0.7 * own.mean()), 1)
        # 7. Steady movement.
        is_steady = np.abs(movement) > 0.5 * (self.t - self.window_start) * self.sizes
        sizes = np.where(is_steady, 3, factor) * self.sizes
        # 8. The limit.
        self.sizes = np.minimum(sizes, np.maximum(self.limit(), 0.75 * self.sizes))
        # 9. A bad start.
        if np.linalg.norm(self.params) < self.first_norm and 0 < self.peak < 1:
            self.rms = self.peak * self.rms
        self.peak = 0
        self.last_movement, self.window_origin, self.window_start = movement, self.fast, self.t

    def limit(self):
        return 0.08 * np.sqrt(np.mean(self.params**2) / (1 + self.t / 10_000))
