"""The constants of the algorithm: one set for all problems. benchmarks/ablation.py varies them."""

from typing import Any, NamedTuple


class Design(NamedTuple):
    # Rprop's factors, and the mean of squared gradients that its step sizes are divided by.
    eta_minus: Any = 0.8
    eta_plus: Any = 1.25
    square_decay: Any = 0.8
    square_prior: Any = 0.1  # fades the preconditioner in while its statistics are few
    damping: Any = 1e-5  # relative to the largest partial derivative
    gain_decay: Any = 0.6
    # The trust radius, relative to the last step.
    radius_growth: Any = 2.5
    # The bases. Between refreshes they wait a share of the steps so far, up to a limit.
    covariance_decay: Any = 0.4
    first_refresh: Any = 4.0
    wait_share: Any = 0.25
    longest_wait: Any = 10.0
