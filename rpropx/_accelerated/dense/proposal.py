"""The next step of the dense model: a sign step, a secant step, or a retreat from a plateau."""

import jax.numpy as jnp
import optax
from jax import Array

from rpropx._accelerated.arithmetic import bounded, largest, norm, ratio
from rpropx._accelerated.dense.factor import Step, damped, newton_step
from rpropx._accelerated.dense.model import LARGEST, RETREAT, SIGNS, Dense
from rpropx._accelerated.trial import Origin, Trial
from rpropx._core.branches import when_on_cpu

# With few coordinates the model is soon exact, and its whole step is best. So the running share is
# raised by this number over the number of coordinates.
_SHARE_SLACK = 15.0
_DAMPING_REACH = 2.0  # radii
# A coordinate may move this many units times √n, and more by its share of the largest gain.
_IDLE_REACH, _EARNED_REACH = 0.13, 1.3
_PAST_THE_FACE = 1.001  # A step that is to end on a face aims beyond it, and is cut there.
_NEGLIGIBLE_SHARE = 0.005  # of the decrease that the model promises per coordinate

# A retreat is tried when the model promises less than this share of the loss. It takes the
# parameters that could be zeroed for less than about the next share, and keeps a little of them.
_NEARLY_DONE, _INSENSITIVE, _RETREAT_TO = 1e-3, 0.1, 0.05
_AS_INSENSITIVE = 0.1  # Only those go that have this share of the slack of the least sensitive.
_RETREAT_AGAIN = 0.05  # the share by which the loss must have changed since the last retreat


def proposed(model: Dense, trial: Trial, origin: Origin) -> tuple[Array, Dense]:
    """The step from `origin` in the user's units, and `model` with that step as its plan."""
    by_signs = model.stage == SIGNS
    grad = model.in_units(origin.grad, origin.free)
    newton = newton_step(model.factor, grad, origin.free)
    promised = norm(newton.whitened) ** 2
    variances = jnp.sum(model.factor**2, axis=1)

    secant_step = _trusted(model, newton, grad, origin)
    secant_move = _earned(secant_step.plain, grad, trial) * model.units
    sign_move = -jnp.sign(jnp.where(origin.free, origin.grad, 0)) * model.signs.sizes
    relative = ratio(sign_move, model.units)
    sign_step = Step(relative, whitened=ratio(relative, jnp.diagonal(model.factor)))
    planned = optax.tree.where(by_signs, sign_step, secant_step)

    retreating = ~by_signs & _retreating(model, origin, variances, promised)
    retreats = jnp.any(retreating)
    retreat_move = jnp.where(retreating, (_RETREAT_TO - 1) * origin.params, 0)

    negligible = variances * grad**2 < _NEGLIGIBLE_SHARE * promised / grad.size
    move = jnp.where(retreats, retreat_move, jnp.where(by_signs, sign_move, secant_move))
    return bounded(move, float(jnp.finfo(move.dtype).max)), model._replace(
        stage=jnp.where(retreats, RETREAT, model.stage),
        planned=Step(bounded(planned.plain, LARGEST), bounded(planned.whitened, LARGEST)),
        negligible=(negligible & origin.free & ~by_signs).astype(jnp.int8),
        retreat_loss=jnp.where(retreats, origin.loss_size, model.retreat_loss),
    )


def _trusted(model: Dense, newton: Step, grad: Array, origin: Origin) -> Step:
    """As much of the model's own step as it is trusted with."""
    share = (1 + _SHARE_SLACK / grad.size) * jnp.exp(model.log_share)
    step = newton.times(jnp.minimum(share, 1))
    reach = _DAMPING_REACH * model.radius
    step = when_on_cpu(
        (model.stage != SIGNS) & (largest(step.plain) > reach),
        lambda step: damped(model.factor, step, origin.free, reach),
        step,
    )
    step = step.times(jnp.minimum(ratio(model.radius, largest(step.plain)), 1))
    if origin.room_below is None:
        return step

    # If the bounds would cut the descent out of the step, it ends at the first face.
    below, above = ratio(origin.room_below, model.units), ratio(origin.room_above, model.units)
    cut = jnp.clip(step.plain, below, above)
    shares = ratio(jnp.abs(cut), jnp.abs(step.plain))
    first_face = jnp.min(jnp.where(shares > 0, shares, 1))
    return step.times(jnp.where(grad @ cut < 0, 1, jnp.minimum(_PAST_THE_FACE * first_face, 1)))


def _earned(step: Array, grad: Array, trial: Trial) -> Array:
    """`step`, without long moves of coordinates that gain little from them.

    Unless the loss is like a parabola, the model knows little about how such a coordinate depends
    on the others, and would drag it along with them until it saturates.
    """
    gains = jnp.maximum(-grad * step, 0)
    reach = _IDLE_REACH * grad.size**0.5 + _EARNED_REACH * ratio(gains, largest(gains))
    return jnp.where(trial.is_quadratic, step, jnp.clip(step, -reach, reach))


def _retreating(model: Dense, origin: Origin, variances: Array, promised: Array) -> Array:
    """The parameters to try near 0, if any.

    Sigmoids and exponentials saturate where their parameters are large. A run that is about to end
    with a parameter that the loss hardly depends on may be on such a plateau, and one trial tells.
    """
    loss = ratio(origin.loss_size, model.grad_unit)
    slack = ratio(variances * loss, ratio(origin.params, model.units) ** 2)
    slack = bounded(jnp.where(origin.free & (model.active > 0), slack, 0), LARGEST)
    insensitive = (slack * _INSENSITIVE > 1) & (slack >= _AS_INSENSITIVE * largest(slack))
    is_untried = jnp.abs(origin.loss_size - model.retreat_loss) > _RETREAT_AGAIN * origin.loss_size
    return insensitive & is_untried & (promised < _NEARLY_DONE * loss)
