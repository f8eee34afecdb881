"""The dense model of accelerated_reference.py: sign steps, then self-scaled BFGS steps.

The library keeps a factor of the inverse Hessian H, in each coordinate's unit. Here H is written
out, and the units only measure how long a step is.
"""

import numpy as np

EPS = np.finfo(float).eps
# Sign steps.
CAUTION, BOLD_SHARE, ZERO_SHARE, WAKING_SHARE, SHARE_AFTER_CHANGE = 0.003, 0.17, 0.3, 0.03, 1e-3
ETA_MINUS, ETA_PLUS, WANTED_CHANGE, INNOCENT_CHANGE = 0.5, 1.2, 0.45, 0.3
ACCELERATION, FIRST_CEILING, LOW_CEILING, HIGHEST_CEILING = 3.0, 30.0, 3.0, 1e3
STEEPENING, GUESS_POWER, WILD_GUESS, BYSTANDER_SHARE = 4.0, 3.0, 100.0, 1e-3
MANY, SMALL_PARAM, MOST_SMALL_PARAMS = 20, 0.1, 0.2
SMALL_DERIVATIVE, MOST_SMALL_DERIVATIVES = 0.003, 0.6
# The stages.
CURVED, UNSEEN_CHANGE, PATIENCE, COORDINATES_PER_STEP, ESCAPE_SHARE = 0.75, 0.002, 10, 8, 0.01
LOST_LOG_SHARE, SMALL_PROBLEM = -5.0, 128
# The update of H.
WILD, STRETCH, LEAST_EFFECT, LEAST_SHARE, HEADROOM = 25.0, 9.0, 4e-3, 0.03, 50.0
SHORTENED = 0.7
SELF_SCALING, EARLY_SHRINKING, FLATNESS_LIMITS = 0.85, 0.35, (0.1, 30.0)
MOST_INFLATION, FEW_COORDINATES, LEAST_INFLATION, INFLATION_PER_SWEEP = 0.02, 20, 0.004, 3.0
SHARE_DECAY, LOG_SHARE_LIMITS, SHARE_SLACK = 0.6, (-10.0, 1.0), 15.0
# The units and the trust region.
UNIT_IN_STEPS, UNIT_DECAY, NEGLIGIBLE_SHARE, STEADY_CHANGE, FEEDING = 4.0, 0.95, 0.005, 0.4, 1.6
TOO_SHORT, UNIT_GROWTH = 1e-3, 2.0
LARGEST_RADIUS, CAUTIOUS_GROWTH, DAMPING_REACH, MOST_REMOVED = 1.0, 1.3, 2.0, 0.999
IDLE_REACH, EARNED_REACH, PAST_THE_FACE = 0.13, 1.3, 1.001
# The retreat.
NEARLY_DONE, INSENSITIVE, AS_INSENSITIVE, RETREAT_TO, RETREAT_AGAIN = 1e-3, 0.1, 0.1, 0.05, 0.05


def are_alike(origin):
    """Whether the parameters are many, and most of them and their derivatives are of a size."""
    magnitudes, slopes = np.abs(origin.params), np.abs(origin.grad)
    return (
        magnitudes.size >= MANY
        and np.mean((magnitudes > 0) & (magnitudes < SMALL_PARAM * magnitudes.mean()))
        <= MOST_SMALL_PARAMS
        and np.mean(slopes <= SMALL_DERIVATIVE * slopes.max()) <= MOST_SMALL_DERIVATIVES
    )


def first_step_sizes(origin):
    """A share of each parameter. One at 0 gets a step that does as much to the loss as another."""
    known = [x for x in (largest(origin.grad * origin.params), origin.loss_size) if x > 0]
    magnitudes, slopes = np.abs(origin.params), np.abs(origin.grad)
    if are_alike(origin):
        magnitudes[:], slopes[:] = magnitudes.mean(), slopes.sum()
    guess = over(ZERO_SHARE * min(known, default=1), slopes)
    bold = np.where(magnitudes != 0, BOLD_SHARE * magnitudes, guess)
    return bold if are_alike(origin) else CAUTION * bold


def bfgs(inverse_hessian, s, y):
    """The textbook update, after which the inverse Hessian takes y to s."""
    conjugating = np.eye(s.size) - np.outer(s, y) / (s @ y)
    return conjugating @ inverse_hessian @ conjugating.T + np.outer(s, s) / (s @ y)


class Dense:
    def __init__(self, sizes, seen, alike=False):
        self.seen, self.stage, self.alike = seen, "signs", alike
        self.sizes, self.ceilings = sizes, np.full_like(sizes, FIRST_CEILING)
        self.overshooters = set()  # the coordinates that overshot since the last accepted step
        self.H, self.units = np.zeros((sizes.size, sizes.size)), np.zeros_like(sizes)
        self.largest_effect = 1.0  # It is what the most important unit does to the loss.
        # The last step was planned as H·pull, and its longest entry was this many units.
        self.pull, self.planned_length = np.zeros_like(sizes), 0.0
        self.radius, self.log_share = LARGEST_RADIUS, 0.0
        self.active, self.negligible = np.zeros((2, sizes.size), bool)
        self.pairs, self.idle, self.retreat_loss = 0, 0, 0.0

    @classmethod
    def taking_over(cls, limited, origin):
        """The hand-over. H starts too large, and a small share of its step makes up for that."""
        limited.seen.add("hand-over")
        model = cls(np.zeros_like(origin.params), limited.seen)
        typical = np.sqrt(np.mean((origin.params / limited.units) ** 2))
        model.units = np.maximum(
            np.abs(origin.params), max(typical, limited.length) * limited.units
        )
        model.H, model.log_share = HEADROOM * limited.inverse_hessian(), -np.log(HEADROOM)
        model.radius = min(limited.length * largest(limited.units / model.units), 1)
        model.stage, model.pairs = "secant", origin.params.size
        return model

    @property
    def least_gain(self):
        """A retreat that gains less than this share of the loss may be on a flatter plateau."""
        return ESCAPE_SHARE if self.stage == "retreat" else 0

    def learn(self, trial, origin, evaluations):
        """A rejected trial teaches as much as an accepted one."""
        is_lost = self.log_share < LOST_LOG_SHARE and not self.alike
        is_lost = is_lost and self.units.size <= SMALL_PROBLEM
        is_own = trial.is_step and self.stage != "retreat" and self.planned_length > 0
        usable = is_own and trial.comparable and trial.step.any()
        descent, curvature = -trial.old_slope, trial.slope - trial.old_slope
        curved = usable and curvature > 0 and (trial.accepted or curvature <= WILD * descent)
        slope_left = trial.slope / trial.old_slope if descent > 0 else 0.0

        planned_descent = -trial.old_grad @ np.where(trial.free, self.H @ self.pull, 0)
        self.made = 1.0
        if usable and 0 < descent < SHORTENED * planned_descent:
            self.seen.add("made only in part")
            self.made = descent / planned_descent
            self.pull = self.pull * self.made
        if curved:
            self.learn_curvature(trial)
        elif usable and trial.accepted:
            self.stretch(trial)
        if is_own:
            self.adapt_radius(trial, slope_left)
        if trial.loss_changed:
            self.radius = LARGEST_RADIUS
        all_seen = np.all(relative_changes(trial)[trial.free] >= UNSEEN_CHANGE)
        found_curvature = trial.accepted and curved and slope_left < CURVED and all_seen
        self.choose_stage(trial, origin, found_curvature, is_lost)
        self.adapt_units(trial, origin, progressed=trial.accepted and usable and self.idle == 0)
        self.active |= origin.grad != 0

    def learn_curvature(self, trial):
        """The BFGS update of a multiple of H."""
        s, planned = trial.step, self.H @ self.pull
        y = trial.curvature_correction * np.where(trial.free, trial.grad - trial.old_grad, 0)
        modelled = planned @ self.pull  # the curvature that the model expected along the step
        if self.stage == "signs":
            scale, scaled = np.sqrt(modelled / (y @ self.H @ y)), np.ones(s.size, bool)
            self.log_share = 0.0
        else:
            flatness, unexplored = modelled / (s @ y), max(1 - self.pairs / s.size, 0)
            shrinking = 0 if self.alike else EARLY_SHRINKING * unexplored
            power = SELF_SCALING if flatness > 1 else shrinking
            most = MOST_INFLATION * min(s.size / FEW_COORDINATES, 1) ** 2
            inflation = 1 + min(most, LEAST_INFLATION + INFLATION_PER_SWEEP / s.size)
            scale = inflation * np.clip(flatness, *FLATNESS_LIMITS) ** power
            scaled = trial.free & self.active
            best_share = np.clip(np.log(flatness / scale), *LOG_SHARE_LIMITS)
            self.log_share = SHARE_DECAY * self.log_share + (1 - SHARE_DECAY) * best_share
        self.pairs += 1

        if scaled.all() and np.allclose(s, planned, rtol=1e-9, atol=0):
            self.seen.add("BFGS")
            self.H = bfgs(scale * self.H, s, y)
            return
        # The step was cut, or some coordinates were held. This is the same update, except that it
        # forgets the planned direction in place of s, and does not rescale what was held.
        self.seen.add("BFGS after a cut")
        conjugating = np.eye(s.size) - np.outer(s, y) / (s @ y)
        self.replace_planned_direction(trial, s / np.sqrt(scale * (s @ y)), conjugating)
        rows = np.where(scaled, np.sqrt(scale), 1)
        self.H *= np.outer(rows, rows)

    def stretch(self, trial):
        """Without upward curvature, the model only becomes flatter along the step."""
        if self.stage == "secant":
            self.seen.add("stretched")
            curvature = self.pull @ self.H @ self.pull / STRETCH
            unchanged = np.eye(trial.step.size)
            self.replace_planned_direction(trial, trial.step / np.sqrt(curvature), unchanged)

    def replace_planned_direction(self, trial, replacement, conjugating):
        direction = self.H @ self.pull / np.sqrt(self.pull @ self.H @ self.pull)
        others = self.H - np.outer(direction, direction)
        new = np.where(trial.free, replacement, direction)
        self.H = conjugating @ others @ conjugating.T + np.outer(new, new)

    def adapt_radius(self, trial, slope_left):
        growth = trial.trust
        if slope_left > 1:  # The slope has steepened, as on the way out of a plateau.
            growth = min(growth, max(CAUTIOUS_GROWTH / np.log(slope_left), CAUTIOUS_GROWTH))
        self.radius = min(growth * self.planned_length, LARGEST_RADIUS)

    def choose_stage(self, trial, origin, found_curvature, is_lost):
        """Sign steps end when one finds curvature, and start over after a stall or an escape."""
        moved = trial.accepted and np.any(
            np.abs(trial.step) > np.maximum(origin.resolution, EPS * self.units)
        )
        was_signs = self.stage == "signs"
        self.idle = 0 if moved or trial.loss_changed or was_signs else self.idle + 1

        if was_signs:
            if trial.is_step:
                self.adapt_sign_steps(trial, origin)
            self.stage = "secant" if found_curvature else "signs"
        elif self.stage == "retreat" and trial.is_step and trial.accepted:
            self.seen.add("escaped")
            magnitudes = np.where(origin.params != 0, np.abs(origin.params), self.units)
            self.stage, self.sizes = "signs", BOLD_SHARE * magnitudes
        elif self.idle >= PATIENCE + self.units.size // COORDINATES_PER_STEP:
            self.seen.add("stalled")
            self.stage, self.sizes = "signs", EPS * self.units
        elif is_lost:
            self.seen.add("lost")
            self.stage, self.sizes = "signs", EPS * self.units
        else:
            self.stage, self.sizes = "secant", EPS * self.units

        if not was_signs:
            self.ceilings, self.overshooters = np.full_like(self.sizes, FIRST_CEILING), set()
        if trial.is_step or not was_signs:
            self.raise_sizes(origin.resolution)
        if trial.loss_changed:
            self.raise_sizes(SHARE_AFTER_CHANGE * self.units)
        if self.stage == "signs":
            self.pairs = 0

    def raise_sizes(self, floor):
        """A step that has shrunk to the floor may grow again."""
        self.overshooters -= set(np.flatnonzero(self.sizes <= floor))
        self.sizes = np.maximum(self.sizes, floor)

    def adapt_sign_steps(self, trial, origin):
        """Rprop's sign rule, with faster growth where a derivative hardly changed."""
        effects = np.abs((trial.grad - trial.old_grad) * trial.step)
        of_guesses = effects[origin.params == 0].max(initial=0)
        is_wild = of_guesses > WILD_GUESS * abs(trial.old_slope)
        if trial.accepted:
            self.overshooters = set()
        for i, change in enumerate(relative_changes(trial)):
            at_ceiling = change * self.ceilings[i] <= WANTED_CHANGE
            growth = self.ceilings[i] if at_ceiling else max(WANTED_CHANGE / change, ETA_PLUS)
            if change > 0:
                growth = min(growth, max(STEEPENING / np.log1p(change), ETA_MINUS))
            agreement = np.sign(trial.old_grad[i]) * np.sign(trial.grad[i])

            if not trial.free[i]:
                factor = 1
            elif trial.accepted:
                factor = growth if agreement > 0 else ETA_MINUS if agreement < 0 else 1
            elif is_wild and effects[i] < BYSTANDER_SHARE * of_guesses:
                self.seen.add("sign step: beside a wild guess")
                factor = 1
            elif trial.finite and trial.slope > 0 and change < INNOCENT_CHANGE:
                self.seen.add("sign step: innocent")  # Another coordinate caused the overshoot.
                factor = growth if at_ceiling else np.sqrt(trial.trust)
            elif origin.params[i] == 0:
                self.seen.add("sign step: a wrong guess")
                factor = trial.trust**GUESS_POWER
            else:
                self.seen.add("sign step: too long")
                factor = trial.trust

            if i in self.overshooters and factor > 1:
                self.seen.add("sign step: barred")
                factor = np.sqrt(trial.trust)
            is_overshoot = not trial.accepted and trial.finite and trial.slope > 0
            if is_overshoot and change >= INNOCENT_CHANGE:
                self.overshooters.add(i)

            self.sizes[i] *= factor
            if at_ceiling and factor > 1:
                self.seen.add("sign step: accelerated")
                self.ceilings[i] = min(ACCELERATION * self.ceilings[i], HIGHEST_CEILING)
            else:
                self.ceilings[i] = LOW_CEILING

    def adapt_units(self, trial, origin, progressed):
        """A unit grows to the parameter's magnitude, and follows it slowly when that shrinks."""
        magnitudes, least = np.abs(origin.params), UNIT_GROWTH * self.units
        if self.stage == "signs":
            shown = UNIT_IN_STEPS * self.sizes
            self.units = np.where(shown > TOO_SHORT * self.units, shown, self.units)
            least = TOO_SHORT * magnitudes
        elif progressed:
            starved = self.negligible & (relative_changes(trial) < STEADY_CHANGE * self.made)
            if starved.any():
                self.seen.add("fed")
            feeding = np.where(starved, FEEDING, 1)
            self.H *= np.outer(feeding, feeding)
            least *= feeding
            self.units = np.where(trial.step != 0, UNIT_DECAY, 1) * feeding * self.units
        self.units = np.maximum(self.units, np.minimum(least, magnitudes))

        # A parameter at 0 gets its unit when it first has a derivative.
        grad = np.where(origin.free, np.abs(origin.grad), 0)
        self.largest_effect = largest(grad * self.units) or self.largest_effect
        woken = (self.units == 0) & (grad != 0)
        if woken.any():
            self.seen.add("woken")
            self.sizes[woken] = WAKING_SHARE * self.largest_effect / grad[woken]
            self.units[woken] = UNIT_IN_STEPS * self.sizes[woken]

        # During sign steps H is diagonal, such that a Newton step would be about a sign step.
        least = LEAST_SHARE * largest(over(self.sizes, self.units)) * self.units
        sizes = np.where(self.sizes > 0, np.maximum(self.sizes, least), 0)
        effects = np.abs(origin.grad) * sizes
        diagonal = over(sizes**2, effects + LEAST_EFFECT * largest(effects * origin.free))
        if self.stage == "signs" and self.alike:
            self.seen.add("alike")
            self.H = np.sqrt(diagonal).mean() ** 2 * np.eye(diagonal.size)
        elif self.stage == "signs":
            self.H = np.diag(diagonal)
        else:
            self.H += np.diag(diagonal * woken)

    def propose(self, trial, origin):
        """The next step from the accepted point."""
        grad = np.where(origin.free, origin.grad, 0)
        if self.stage == "signs":
            step = -np.sign(grad) * self.sizes
            self.pull, self.planned_length = over(step, np.diag(self.H)), self.length(step)
            self.negligible = np.zeros(grad.size, bool)
            return step

        promised = grad @ self.H @ grad
        expected = np.diag(self.H) * grad**2
        self.negligible = origin.free & (expected < NEGLIGIBLE_SHARE * promised / grad.size)
        retreating = self.retreating(origin, promised)
        if retreating.any():
            self.seen.add("retreat")
            self.stage, self.retreat_loss = "retreat", origin.loss_size
            return np.where(retreating, (RETREAT_TO - 1) * origin.params, 0)

        self.pull = self.trusted_pull(grad, origin)
        step = origin.free * (self.H @ self.pull)
        self.planned_length = self.length(step)
        if trial.is_quadratic:
            return step
        # A coordinate that gains little from a long move does not make it.
        gains = np.maximum(-grad * step, 0)
        reach = IDLE_REACH * np.sqrt(grad.size) + EARNED_REACH * over(gains, largest(gains))
        if np.any(np.abs(step) > reach * self.units):
            self.seen.add("not earned")
        return np.clip(step, -reach * self.units, reach * self.units)

    def trusted_pull(self, grad, origin):
        """The vector that H turns into the step. For a whole Newton step it would be `-grad`."""

        def step_of(pull):
            return origin.free * (self.H @ pull)

        pull = -grad * min((1 + SHARE_SLACK / grad.size) * np.exp(self.log_share), 1)

        # Far outside the trust region, take one step of steepest descent on the length in units. It
        # removes mostly flat directions, and ends where the step is short enough, or shortest.
        length, reach = self.length(step_of(pull)), DAMPING_REACH * self.radius
        if length > reach:
            self.seen.add("damped")
            step = over(step_of(pull), self.units)
            flat_pull = over(step, self.units)
            image = over(step_of(flat_pull), self.units)
            overlap = step @ image / np.linalg.norm(image)
            excess = step @ step * (1 - (reach / length) ** 2)
            removed = min(overlap - np.sqrt(max(overlap**2 - excess, 0)), MOST_REMOVED * overlap)
            pull = pull - removed / np.linalg.norm(image) * flat_pull

        length = self.length(step_of(pull))
        if length > self.radius:
            self.seen.add("shortened")
            pull = pull * self.radius / length

        # If the bounds would cut the descent out of the step, it ends at the first face.
        step = step_of(pull)
        cut = np.clip(step, origin.room_below, origin.room_above)
        if grad @ cut >= 0 and np.any(cut != step):
            self.seen.add("ended at a face")
            first_face = np.min(cut[cut != 0] / step[cut != 0], initial=1)
            pull = pull * min(PAST_THE_FACE * first_face, 1)
        return pull

    def retreating(self, origin, promised):
        """Near the end, the parameters that the loss hardly depends on are tried near 0, once."""
        loss = origin.loss_size
        if promised >= NEARLY_DONE * loss or abs(loss - self.retreat_loss) <= RETREAT_AGAIN * loss:
            return np.zeros_like(origin.free)
        slack = over(np.diag(self.H) * loss, origin.params**2) * (origin.free & self.active)
        return (slack > 1 / INSENSITIVE) & (slack >= AS_INSENSITIVE * largest(slack))

    def length(self, step):
        return largest(over(step, self.units))


def relative_changes(trial):
    """By what share each derivative changed along the step."""
    changes = over(np.abs(trial.grad - trial.old_grad), np.abs(trial.old_grad))
    return np.where(trial.old_grad != 0, changes, 1)


def largest(x):
    return np.abs(x).max()


def over(numerator, denominator):
    """The quotient, and 0 where `denominator` is: a parameter at 0 may have no unit yet."""
    return numerator / np.where(denominator > 0, denominator, np.inf)
