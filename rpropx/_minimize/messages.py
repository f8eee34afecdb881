"""The outcome of a run in words, with what to try next."""

from rpropx._minimize.findings import Finding, Status

_MEETS_GTOL = "Converged: the projected gradient is within `gtol`."
_MISSES_GTOL = (
    "At a local minimum, but the noise of the loss keeps the gradient above `gtol`. Raise `gtol`, "
    "or leave it out."
)
_JUST_IN_TIME = "Reached the step limit, and the best point is a local minimum."
_LEVEL = "The loss stays level along some direction, so other parameters fit as well as these."
_EMPTY_BOX = (
    "No point lies inside `bounds`: a lower bound exceeds its upper one, or one is NaN. The bounds "
    "of the optimizer count too."
)
_ROUGH = (
    "No minimum could be confirmed, because no parabola fits the loss here. Smooth any kink or "
    "jump, tighten the tolerance of any solver inside it, and check any custom gradient. If the "
    "parameters have grown huge, add a penalty."
)
_VANISHED = (
    "The loss has fallen to 0 within rounding, but no minimum could be confirmed. If it only tends "
    "to 0 as the parameters grow, as with classes that can be separated, add a penalty. If it has "
    "a kink there, this may be the answer."
)
_CAUSES = {
    Finding.FLAT: (
        "The loss is flat here, in some parameters or in all: it has saturated or underflowed, or "
        "it ignores them. Start nearer to the answer, or limit them with `bounds` or a penalty."
    ),
    Finding.UNFINISHED: (
        "No minimum could be confirmed, because the loss is too ill-conditioned for its many "
        "parameters. Standardize the data, or add a penalty."
    ),
    Finding.HELD: (
        "The loss still falls along parameters that the optimizer does not move. If they are "
        "frozen on purpose, say so with `frozen=`. If they are clipped, use `bounds` for that. If "
        "they start on a saddle, start elsewhere."
    ),
}
# A minimum whose loss has fewer than four reliable digits is worth a warning. One that has none is
# an exact fit.
_BLURRED, _EXACT = 1e-4, 1e-1
_NEXT_TO_NOTHING = 1e-10  # This is a share of the loss at the start.


def message(
    status: Status, finding: Finding, *, value: float, start_value: float, noise: float, bits: int
) -> str:
    """`noise` is that of the loss `value`, and `bits` the width of the narrowest dtype."""
    is_minimum = finding in (Finding.MINIMUM, Finding.LEVEL_MINIMUM)
    if finding == Finding.EMPTY_BOX:
        return _EMPTY_BOX
    if status == Status.CONVERGED and not is_minimum:
        return _MEETS_GTOL
    if status == Status.STEP_LIMIT and is_minimum:
        return _JUST_IN_TIME
    try_float64 = f"The {bits}-bit precision may be the limit: try float64."
    if status == Status.NON_FINITE and bits < 64:
        return f"{status.message} {try_float64}"
    if status not in (Status.CONVERGED, Status.NO_PROGRESS):
        return status.message

    has_vanished = abs(value) < _NEXT_TO_NOTHING * start_value
    if has_vanished and not is_minimum and finding not in _CAUSES:
        return _VANISHED
    if is_minimum:
        sentences = [status.message if status == Status.CONVERGED else _MISSES_GTOL]
    else:
        sentences = [status.message, _CAUSES.get(finding, _ROUGH)]
    is_blurred = is_minimum and _BLURRED * abs(value) < noise < _EXACT * abs(value)
    if is_blurred:
        sentences.append(f"Noise blurs the loss by {noise / abs(value):.0e} of its value.")
    if finding == Finding.LEVEL_MINIMUM:
        sentences.append(_LEVEL)
    is_sharp = status == Status.CONVERGED and finding == Finding.MINIMUM and not is_blurred
    if bits < 64 and not is_sharp and finding != Finding.HELD:
        sentences.append(try_float64)
    return " ".join(sentences)
