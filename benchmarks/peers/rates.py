"""The search for the learning rate and the schedule that suit an optimizer best."""

from typing import NamedTuple

import optax

# The rates are 10^(rung / 2). A search starts on the rungs from 0.003 to 0.1, and its limits of
# 1e-8 and 100 only end it where the loss does not depend on the rate.
FIRST_RUNGS = range(-5, -1)
LOWEST_RUNG, HIGHEST_RUNG = -16, 4


class Setting(NamedTuple):
    rung: int
    cosine: bool
    budget: int

    @property
    def rate(self):
        return 10 ** (self.rung / 2)

    def schedule(self, count):
        """The rate at a step: constant, or decayed to 0 over the budget. Fields may be traced."""
        decay = optax.cosine_decay_schedule(1.0, decay_steps=1, alpha=1.0 - self.cosine)
        return self.rate * decay(count / self.budget)

    def __str__(self):
        return f"{self.rate:.1g}, {'cosine' if self.cosine else 'constant'} for {self.budget}"


def best_settings(final_loss, budgets):
    """For each budget, from the shortest, the `Setting` with the lowest `final_loss(setting)`."""
    finalists = {budget: {} for budget in budgets}
    for cosine in (False, True):
        rungs = FIRST_RUNGS
        for budget in sorted(budgets):
            best, loss = search(final_loss, [Setting(rung, cosine, budget) for rung in rungs])
            finalists[budget][best] = loss
            # Longer runs cost more and favour lower rates, so their grid starts small and lower.
            rungs = range(best.rung - 2, best.rung + 1)
    return [min(losses, key=losses.get) for losses in finalists.values()]


def search(final_loss, grid):
    """The best setting and its loss. The grid grows until the best has a neighbour on each side."""
    losses = {setting: final_loss(setting) for setting in grid}
    while True:
        best = min(losses, key=losses.get)
        rungs = [r for r in (best.rung - 1, best.rung + 1) if LOWEST_RUNG <= r <= HIGHEST_RUNG]
        untried = [s for rung in rungs if (s := best._replace(rung=rung)) not in losses]
        if not untried:
            return best, losses[best]
        losses |= {setting: final_loss(setting) for setting in untried}
