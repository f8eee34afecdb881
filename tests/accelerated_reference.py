"""`accelerated_rprop` in plain NumPy, to be read from top to bottom.

This file has one update and the judge. The two models are in accelerated_reference_dense.py and
accelerated_reference_limited.py. The parameters are one float64 vector, everything is in the user's
own units, and nothing guards against overflow. Each part notes the branches that it takes in the
set `seen`, so that the tests can tell what they have covered.
"""

from dataclasses import dataclass

import numpy as np
from accelerated_reference_dense import Dense, are_alike, first_step_sizes
from accelerated_reference_limited import Limited

EPS = np.finfo(float).eps
RESOLUTION = 8 * EPS  # the shortest step worth taking, relative to the parameter
SURE_MOVE = 2 * RESOLUTION
LEARNING_RATE = 0.01
HANDOVER_LEAST, ENTRIES_PER_EVALUATION = 75, 8000
# The judge.
ROUNDING, RESOLVED_IN_ROUNDINGS, JUMP_IN_SLOPES = 2 * EPS, 1000, 100
RECHECK_EVERY, RECHECK_UNEXPLAINED_EVERY, RETURNS = 5, 2, 3
PATIENCE, DOUBT_DURATION, DRIFT_CALLS = 8, 20, 12
REPEATABLE, AGREEMENT, DRIFT_CALLS_WITHOUT_VALUE = 16 * EPS, 0.1, 40
TIED_IN_NOISES, RESOLVED_IN_NOISES, NOISE_DECAY = 3.0, 30.0, 0.98
RESIDUAL_ERROR, MOST_NOISE = 100 * EPS, EPS**0.25
# What a trial says about the next step.
SHORTEST_RETRY, LONGEST_RETRY, GROWTH, QUADRATIC_GROWTH = 0.14, 0.6, 3.0, 10.0
NEARLY_QUADRATIC, CUBIC_LIMIT = 0.1, 3.0
# What follows in a chain.
ALIKE, LEAST_SCALE, LARGEST_DECAY = 0.2, 1e-3, 0.25


class Reference:
    """The optimizer, for up to 128 parameters. Its arguments are those of `accelerated_rprop`."""

    def __init__(self, size, learning_rate=None, memory=None, dense=None, bounds=None):
        self.learning_rate, self.memory, self.dense = learning_rate, memory, dense
        self.lower, self.upper = bounds or (-np.inf, np.inf)
        self.seen = set()
        self.judge, self.model = Judge(self.seen), None
        self.followers = Followers(size, self.seen)
        # The accepted point, its gradient, and how much that changes from call to call.
        self.params, self.grad, self.drift = np.zeros((3, size))
        # Which coordinates the last update held, and which it surely meant to move.
        self.held, self.meant_to_move = np.zeros((2, size), bool)

    def update(self, x, grad, value=None):
        """The next point to evaluate, given the gradient and the loss at `x`."""
        evaluations = self.judge.evaluations

        # 1. Judge the trial. A coordinate that was meant to move and did not is held from outside.
        stuck = self.meant_to_move & (x == self.params)
        free = ~self.held & ~stuck
        trial = Trial(np.where(free, x - self.params, 0), free, self.grad + self.drift, grad)
        trial.least_gain = self.model.least_gain if isinstance(self.model, Dense) else 0
        has_returned_twice = self.judge.returns >= 2 and evaluations > 0
        self.followers.measure(x, self.params, trial.old_slope, has_returned_twice)
        self.judge.decide(
            trial,
            value,
            at_origin=np.all(np.abs(x - self.params) <= RESOLUTION * np.abs(self.params)),
            grad_change=np.abs(grad - self.grad).max() / np.abs(grad).max(initial=1e-300),
        )
        if not trial.finite:
            trial.grad = trial.old_grad
        if trial.measures_drift:
            self.drift = grad - self.grad
        elif not self.judge.drifting:
            self.drift = np.zeros_like(x)
        if trial.accepted:
            self.params, self.grad = x, grad
        else:
            self.grad = trial.old_grad
        if self.judge.evaluations == 0:
            return x

        # 2. Hold the coordinates that cannot move.
        at_bound = (self.params <= self.lower) & (self.grad >= 0)
        at_bound |= (self.params >= self.upper) & (self.grad <= 0)
        origin = Origin(
            params=self.params,
            grad=self.grad + self.drift,
            free=~stuck & ~at_bound,
            resolution=RESOLUTION * np.abs(self.params),
            room_below=self.lower - self.params,
            room_above=self.upper - self.params,
            loss_size=self.judge.loss_size,
        )
        if at_bound.any():
            self.seen.add("held by a bound")
        if stuck.any():
            self.seen.add("held from outside")

        # 3. Let the model learn from the trial, and propose a step.
        if self.model is None:
            self.model = self.first_model(origin)
        self.model.learn(trial, origin, evaluations)
        step = self.model.propose(trial, origin)
        due = HANDOVER_LEAST + x.size**2 // ENTRIES_PER_EVALUATION
        if isinstance(self.model, Limited) and self.dense and evaluations >= due:
            self.model = Dense.taking_over(self.model, origin)

        # 4. Take the step from the accepted point, unless that is to be rechecked. A stuck
        # coordinate is only pushed a little, to find out when it gives way.
        larger = np.maximum(np.abs(self.params), np.abs(x))
        sure_move = SURE_MOVE * (larger + np.abs(self.params - x)) + np.finfo(float).tiny / EPS
        step = np.where(stuck, -np.sign(self.grad) * sure_move, step)
        if self.judge.returns > 0:
            step = np.zeros_like(x)
        step = np.clip(step, origin.room_below, origin.room_above)
        self.held = ~origin.free
        self.meant_to_move = ~at_bound & (stuck | (np.abs(step) > sure_move))
        way_back = self.params - x
        extra = way_back / self.followers.scale - way_back + self.followers.decays * x
        return self.params + step + extra

    def first_model(self, origin):
        sizes = np.full_like(origin.params, self.learning_rate or LEARNING_RATE)
        own_sizes = first_step_sizes(origin) if self.learning_rate is None else sizes
        if self.memory is None and self.dense is not False:
            return Dense(
                own_sizes, self.seen, alike=self.learning_rate is None and are_alike(origin)
            )
        return Limited(sizes, self.memory, self.seen)


class Followers:
    """The scale and the weight decay after the optimizer, as two returns in a row show them."""

    def __init__(self, size, seen):
        self.seen, self.decays = seen, np.zeros(size)
        self.slope, self.undone, self.scale = 0.0, 0.0, 1.0

    def measure(self, x, origin, slope, has_returned_twice):
        before, undone = self.undone, 1 - slope / self.slope if self.slope else 1.0
        self.slope, self.undone, self.scale = slope, undone, 1.0
        if not has_returned_twice:
            return
        if abs(undone - before) <= ALIKE * before and undone > LEAST_SCALE:
            self.seen.add("made up for a scale")
            self.scale = undone
            return
        missed = (np.abs(origin - x) > RESOLUTION * np.abs(origin)) & (origin != 0)
        shares = (origin - x)[missed] / origin[missed]
        if abs(undone) > ALIKE or not missed.any():
            return
        if shares.std() <= ALIKE * abs(shares.mean()) and abs(shares.mean()) < LARGEST_DECAY:
            self.seen.add("made up for weight decay")
            self.decays[missed] = np.clip(self.decays[missed] + shares, 0, LARGEST_DECAY)


@dataclass
class Origin:
    """The accepted point, from which the next step starts."""

    params: np.ndarray
    grad: np.ndarray
    free: np.ndarray
    resolution: np.ndarray
    room_below: np.ndarray
    room_above: np.ndarray
    loss_size: float  # It is 0 if there is no value to believe.


@dataclass
class Trial:
    """The point that was just evaluated. The judge fills in the fields that have defaults."""

    step: np.ndarray
    free: np.ndarray
    old_grad: np.ndarray
    grad: np.ndarray
    least_gain: float = 0.0  # The step has to gain this share of the loss.
    is_step: bool = False  # It is false for the first call and for a recheck.
    finite: bool = False
    accepted: bool = False
    comparable: bool = False  # Both ends of the step lie on the same loss.
    loss_changed: bool = False
    measures_drift: bool = False
    drifts: bool = False
    rise: float = 0.0

    @property
    def old_slope(self):
        return self.old_grad @ self.step

    @property
    def slope(self):
        return self.grad @ self.step

    @property
    def skew(self):
        """How far the cubic through both losses and slopes is from a parabola."""
        if self.slope <= self.old_slope:
            return 0.0
        return 6 * ((self.old_slope + self.slope) / 2 - self.rise) / (self.slope - self.old_slope)

    @property
    def curvature_correction(self):
        """The curvature at the accepted end of the step, over its mean along the step."""
        correction = 1 + self.skew if self.accepted else 1 - self.skew
        return np.clip(correction, 1 / CUBIC_LIMIT, CUBIC_LIMIT)

    @property
    def is_quadratic(self):
        return self.slope > self.old_slope and abs(self.skew) <= NEARLY_QUADRATIC

    @property
    def trust(self):
        """How long the next step may be, as a multiple of this one."""
        if not self.is_step:
            return 1.0
        if self.accepted:
            return QUADRATIC_GROWTH if self.is_quadratic else GROWTH
        if not self.finite or self.rise <= self.old_slope:
            return SHORTEST_RETRY
        minimum_of_parabola = -self.old_slope / (2 * (self.rise - self.old_slope))
        return np.clip(minimum_of_parabola, SHORTEST_RETRY, LONGEST_RETRY)


class Judge:
    """It accepts or rejects each trial, and finds out whether the loss has changed."""

    def __init__(self, seen):
        self.seen = seen
        self.accepted_value = None
        self.loss_size = self.largest_loss = self.noise = 0.0
        self.evaluations = self.rejections = self.doubt = self.drift_clock = 0
        self.drifting, self.jumps_in_a_row, self.understated = False, 0, False
        # The number of updates in a row that only went back to the accepted point. The first call
        # counts as the last of them, and so accepts any finite point.
        self.returns = RETURNS

    def decide(self, trial, value, at_origin, grad_change):
        trial.is_step, trial.drifts = self.returns == 0, self.drifting
        trial.finite = not np.isnan(trial.grad).any() and (value is None or value < np.inf)
        self.new_noise = NOISE_DECAY * self.noise
        if not trial.finite:
            self.seen.add("not finite")
            wants_recheck = self.rejected(trial, unexplained=False)
        elif trial.is_step:
            wants_recheck = self.judge_step(trial, Evidence(trial, value, self.accepted_value))
        else:
            loss = Evidence(trial, value, self.accepted_value)
            change = loss.share if loss.is_known else grad_change
            wants_recheck = self.judge_recheck(trial, loss, at_origin, change)

        if trial.accepted:
            self.accepted_value, self.rejections = value, 0
        if trial.finite:
            self.evaluations += 1
        # No more noise is believed than rounding could leave in residuals that have shrunk.
        size = abs(self.accepted_value or 0)
        self.largest_loss = max(self.largest_loss, size)
        possible = min(RESIDUAL_ERROR * np.sqrt(size * self.largest_loss), MOST_NOISE * size)
        self.noise = min(self.new_noise, possible)
        believed = self.accepted_value is not None and self.doubt <= PATIENCE
        self.loss_size = abs(self.accepted_value) if believed else 0.0

        # A doubted value may drift, so it is rechecked from time to time. Only two evaluations in a
        # row measure a drift, so the clock waits at 2 for an accepted step.
        is_recheck = trial.accepted and not trial.is_step
        if not is_recheck and (self.drift_clock > 2 or (self.drift_clock == 2 and trial.accepted)):
            self.drift_clock -= 1
        if self.drift_clock == 0 and self.doubt > PATIENCE:
            self.drift_clock = DRIFT_CALLS
        if self.drift_clock == 0 and value is None:
            self.drift_clock = DRIFT_CALLS_WITHOUT_VALUE
        if wants_recheck or self.drift_clock == 1:
            self.returns = min(self.returns + 1, RETURNS)
        else:
            self.returns = 0

    def judge_step(self, trial, loss):
        """Judge a finite step, and return whether the accepted point is to be rechecked."""
        believed = loss.is_known and self.doubt <= PATIENCE
        trapezoid = (trial.old_slope + trial.slope) / 2
        if self.understated:
            loss.jumped = loss.resolved = False
        self.jumps_in_a_row = self.jumps_in_a_row + int(loss.fell) if loss.jumped else 0
        if believed and (loss.rose or loss.fell) and abs(loss.rise) > TIED_IN_NOISES * self.noise:
            self.seen.add("judged by the value")
            trial.accepted = loss.fell
        else:
            self.seen.add("judged by the slopes")
            trial.accepted = trapezoid <= 0
        overshot = trial.slope > 0 and loss.rise > loss.slopes + TIED_IN_NOISES * self.noise
        trial.accepted &= not (self.understated and overshot)
        if trial.least_gain and abs(trial.slope) <= abs(trial.old_slope):
            trial.accepted &= loss.share > trial.least_gain
        resolved = loss.resolved and abs(loss.rise) > RESOLVED_IN_NOISES * self.noise
        trial.rise = loss.rise if believed and resolved else trapezoid

        jumped = believed and loss.jumped
        trial.comparable, trial.loss_changed = not jumped, jumped and loss.fell
        if loss.jumped:
            # A jump upwards may be a cliff of an unchanged loss, which the recheck will show.
            self.seen.add("jumped down" if loss.fell else "jumped up")
            self.review_doubt(contradicted=loss.fell or not believed, fell=False)
        else:
            margin = abs(trial.slope - trial.old_slope) / 2 + AGREEMENT * abs(trapezoid)
            mismatch = abs(loss.rise - trapezoid)
            is_suspect = self.doubt > 0 or mismatch < TIED_IN_NOISES * self.noise
            if believed and mismatch > margin and is_suspect:
                self.seen.add("noise")
                self.new_noise = max(self.new_noise, mismatch)
            confirmed = loss.fell and mismatch <= margin
            self.review_doubt(contradicted=loss.rose and trial.slope < 0, fell=confirmed)

        if trial.accepted:
            return jumped and self.jumps_in_a_row >= 2
        unexplained = believed and abs(loss.rise - trapezoid) > loss.slopes
        return self.rejected(trial, unexplained) or jumped

    def rejected(self, trial, unexplained):
        """Count a rejection, and return whether it is time for a recheck."""
        if not trial.is_step:
            return True
        self.seen.add("rejected")
        self.rejections += 1
        if unexplained and self.rejections % RECHECK_UNEXPLAINED_EVERY == 0:
            return True
        return self.rejections % RECHECK_EVERY == 0

    def judge_recheck(self, trial, loss, at_origin, change):
        """Judge a return to the accepted point, and return whether it takes another."""
        trial.accepted = at_origin or self.returns >= RETURNS
        self.review_doubt(contradicted=False, fell=False)
        if not trial.accepted:
            return True

        if self.evaluations == 0:
            return False
        if change > REPEATABLE:
            self.jumps_in_a_row, self.understated = 0, False
        elif self.jumps_in_a_row >= 2:
            self.seen.add("the jumps were false alarms")
            self.understated = True
        if change <= REPEATABLE:
            self.seen.add("rechecked: the same loss")
            self.drift_clock, self.drifting = 0, False
        elif self.drift_clock == 1:
            self.seen.add("rechecked: a drift")
            trial.measures_drift, self.doubt = True, PATIENCE + DOUBT_DURATION
            self.drift_clock, self.drifting = 0, True
        else:
            self.seen.add("rechecked: another loss")
            trial.loss_changed = change > EPS**0.5
            if trial.loss_changed:
                self.doubt = PATIENCE + DOUBT_DURATION
            self.drift_clock, self.drifting = 1, False
        return False

    def review_doubt(self, contradicted, fell):
        """Up to `PATIENCE` the doubt counts contradictions. Above, it counts down the calls."""
        if contradicted and self.doubt >= PATIENCE:
            self.seen.add("doubted")
            self.doubt = PATIENCE + DOUBT_DURATION
        elif self.doubt > PATIENCE:
            self.doubt -= 1
        elif fell:
            self.doubt = 0
        elif contradicted:
            self.doubt += 1


class Evidence:
    """What the value says of a trial. A missing one says nothing."""

    def __init__(self, trial, value, accepted_value):
        self.is_known = value is not None and accepted_value is not None
        self.slopes = abs(trial.old_slope) + abs(trial.slope)
        self.rise, size = (value - accepted_value, abs(value)) if self.is_known else (0.0, 0.0)
        self.share = abs(self.rise) / max(size, abs(accepted_value or 0), 1e-300)
        self.rose, self.fell = self.rise > ROUNDING * size, self.rise < -ROUNDING * size
        self.resolved = abs(self.rise) > RESOLVED_IN_ROUNDINGS * ROUNDING * size
        self.jumped = abs(self.rise) > JUMP_IN_SLOPES * self.slopes + np.sqrt(EPS) * size
