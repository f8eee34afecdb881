"""Rprop's sign rule, applied to the fast iterate's net movement over a window of steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._core.packing import RESTED, STEPPED, Step, pack, unpack
from rpropx._core.precision import cast, widen
from rpropx._core.rule import Part
from rpropx._core.step_size import Adaptation, automatic_floor, compare_signs, longest_step
from rpropx._core.xla import after
from rpropx._minibatch.scale import root_mean_square
from rpropx._minibatch.state import is_running

ADAPTATION = Adaptation(eta_minus=0.75, eta_plus=1.3)
_FIRST_LENGTH = 70
_LENGTH_GROWTH = 0.03  # A window is longer than the first by this share of the steps so far.
_SHARING = 0.7  # The whole leaf's evidence has this weight against the coordinate's own.
_STEADY_SPEED = 0.5  # Noise alone does not move a coordinate by this share of a step at every step.
_STEADY_GAIN = 3  # The step size of a coordinate that moved faster grows by this factor.
_RELATIVE_LIMIT = 0.08  # A step size may be this share of its leaf's root mean square.
# After about this many steps the limit falls as 1/√t. Noise adds the square of each step to the
# squared weights, so steps in a fixed proportion to the weights would let both grow exponentially.
_LIMIT_ONSET = 10_000
_FIRST_CUT = 0.2  # The limit may cut the first step size of a matrix to this share.


class Window(NamedTuple):
    """One part's share of the fields of the state that the end of a window writes."""

    packed: Array
    origin: Array


def is_over(*, length: Array, count: Array) -> Array:
    """Whether a window ends after `count` steps. The run starts by ending one of length 0."""
    return (length >= _FIRST_LENGTH + _LENGTH_GROWTH * count) | (count == 0)


@jax.jit
def next_window(part: Part, old: Window, fast: Array, *, length: Array, count: Array) -> Window:
    """Adapt the step sizes to the window that ends at the fast iterate `fast`."""
    length, count = cast((length, count), fast.dtype)
    last, x, is_first = unpack(old.packed), widen(part.param), length == 0
    descent = jnp.where(is_first, 0, part.box.projected_gradient(x, old.origin - fast))

    is_steady = jnp.abs(descent) > _STEADY_SPEED * length * last.size
    size = last.size * jnp.where(is_steady, _STEADY_GAIN, _sign_rule(descent, last.grad_sign))

    # A step size above the limit comes down to it no faster than flips would bring it.
    cut = jnp.where(is_first, _FIRST_CUT if x.ndim > 1 else 1, ADAPTATION.eta_minus)
    size = jnp.minimum(size, jnp.maximum(_limit(x, count), cut * last.size))
    size = jnp.clip(size, automatic_floor(part.param, x.dtype), longest_step(part.param.dtype))

    kind = jnp.where(is_running(last), jnp.where(descent != 0, STEPPED, RESTED), last.kind)
    packed = pack(Step(size=size, downward=descent > 0, kind=kind))
    # With `after`, XLA overwrites the origin in place. Without it, it copies it on every step.
    return Window(packed=packed, origin=after(fast, packed))


def _sign_rule(descent: Array, last_sign: Array) -> Array:
    """The factor for each step size: a geometric mean of its own verdict and its leaf's."""
    signs = compare_signs(descent, last_sign)
    own = jnp.log(ADAPTATION(jnp.ones_like(descent), grow=signs.agree, shrink=signs.flip))
    return jnp.exp(own + jnp.where(descent != 0, _SHARING * (own.mean() - own), 0))


def _limit(x: Array, count: Array) -> Array:
    """The largest step size that the sign rule may give.

    Any slow drift makes windows agree, as that of weight decay does. Without a limit it would grow
    the steps until their noise wrecks the leaf.
    """
    return _RELATIVE_LIMIT * root_mean_square(x) / jnp.sqrt(1 + count / _LIMIT_ONSET)
