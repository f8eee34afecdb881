"""`minibatch_rprop` for one array in plain NumPy, numbered as in docs/minibatch.md.

It keeps the fast iterate, its average and whole basis matrices, where the library keeps an offset
and low-rank factors. It knows nothing of bounds, NaN or half precision.
"""

import numpy as np


def along(matrix, x, axis):
    return np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)


def root_mean_square(x):
    return np.sqrt(np.mean(x**2))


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
        self.rate, self.peaks, self.floor = learning_rate, np.zeros_like(params), 1
        self.window_scale = root_mean_square(params)
        self.sizes = np.full_like(params, self.full_size() / (10 if params.any() else 40))

    def step(self, grad):
        if self.t - self.window_start >= 70 + 0.03 * self.t:
            self.end_window()
        elif self.window_start == 0:
            self.open(grad)
        self.t += 1
        direction = self.direction(grad)
        # 3. The fast iterate.
        self.fast = self.fast - self.sizes * (direction + self.weight_decay * self.params)
        # 4. The average and the parameters.
        self.average = self.average + 8 / (self.t + 7) * (self.fast - self.average)
        self.params = 0.9 * self.average + 0.1 * self.fast
        return self.params

    def movement(self):
        return np.where(self.peaks > 0, self.fast - self.window_origin, 0)

    def full_size(self):
        scale = max(root_mean_square(self.params), 0 if self.window_scale else 0.25)
        return np.clip(self.rate, min(self.rate, 0.08) * scale, max(4 * self.rate, 0.08) * scale)

    def open(self, grad):
        # 6. The first window.
        distance = root_mean_square(self.movement())
        earned = 1.4 * distance / np.sqrt(max(np.mean(grad != 0), 1 / 8) * (self.t + 1))
        self.sizes = np.maximum(self.sizes, min(earned, self.full_size()))

    def direction(self, grad):
        self.learn_bases(grad)
        # 1. Into the bases.
        for axis, basis in self.bases.items():
            grad = along(basis.matrix.T, grad, axis)
        # 2. Over the RMS, and out of the bases.
        rms = np.where(self.rms > 0, self.rms, np.abs(grad))
        if self.t == 2:
            rms = np.where(grad != 0, np.minimum(rms, 10 * np.abs(grad)), rms)
        size = np.minimum(np.abs(grad), 10 * rms)
        weight = (1 + 3 / (1 + self.t / 1000)) / (self.t + 4)
        self.rms = np.maximum(np.sqrt((1 - weight) * rms**2 + weight * size**2), size / 5)
        direction = np.clip(grad / np.where(self.rms > 0, self.rms, 1), -5, 5)
        peaks = np.where(grad != 0, np.abs(direction) + 2.0**-14, 0)
        self.peaks = np.maximum(self.peaks, np.float16(peaks))
        for axis, basis in self.bases.items():
            direction = along(basis.matrix, direction, axis)
        return direction

    def learn_bases(self, grad):
        # 5. After a square number of steps the bases turn, and some gradients are observed.
        if self.bases and self.t > 1 and np.sqrt(self.t - 1).is_integer():
            squares = self.rms**2
            for axis, basis in self.bases.items():
                squares = along(basis.turn(), squares, axis)
            self.rms = np.sqrt(np.maximum(squares, (1e-5 * self.rms.max()) ** 2))
        if self.t % np.clip(round(np.sqrt(self.t)) // 2, 1, 4) == 0:
            for axis, basis in self.bases.items():
                basis.observe(grad, axis)

    def end_window(self):
        movement, length = self.movement(), self.t - self.window_start
        speed, scale = movement / (length * self.sizes), root_mean_square(self.params)
        # 7. The sign rule, steady movement and rattling.
        agreement = np.sign(movement) * np.sign(self.last_movement)
        own = np.log(np.select([agreement > 0, agreement < 0], [1.3, 0.75], 1))
        factor = np.where(movement != 0, np.exp(0.3 * own + 0.7 * own.mean()), 1)
        sizes = np.where(np.abs(speed) > 0.5, 3, factor) * self.sizes
        if np.linalg.norm(length * speed) < np.linalg.norm(self.peaks) / 3:
            sizes = np.where(movement != 0, sizes / 2, sizes)
        # 8. The limit.
        limit = 0.08 * scale / np.sqrt(1 + self.t / 10_000)
        self.sizes = np.minimum(sizes, np.maximum(limit, 0.75 * self.sizes))
        # 9. The whole model forgets.
        level = root_mean_square(self.peaks[self.peaks > 0])
        floor = min(self.floor * (self.window_scale / scale) ** 100, 1)
        if np.linalg.norm(speed) > 0.2 * np.linalg.norm(self.peaks):
            floor = 1
        factor, restored = min(level / max(floor, 1e-300), 1), np.clip(level, floor, 1)
        self.floor = max(floor, restored**2, restored / 10)
        # 10. Single coordinates forget.
        own = np.clip(self.peaks / factor / self.floor, np.exp(-10 * length / self.t), 1)
        self.rms = self.rms * factor * np.where(self.peaks > 0, own, 1)

        self.peaks, self.window_scale = np.zeros_like(self.peaks), scale
        self.last_movement, self.window_origin, self.window_start = movement, self.fast, self.t
