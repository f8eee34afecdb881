"""The seven published rules, and the `scale_by_*` forms of two of them, as users call them."""

from typing import Any

import optax
from jax.typing import ArrayLike

from rpropx._classic.adpbp.rules import AdpBP90a, AdpBP90b
from rpropx._classic.elementwise import (
    Elementwise,
    backtrack,
    backtrack_if_worse,
    keep_stepping,
    rest,
)
from rpropx._classic.full_backtracking import FullBacktracking
from rpropx._core import checks
from rpropx._core.bounds import Bounds, check_bounds
from rpropx._core.leaves import PyTree
from rpropx._core.optimizer import Optimizer
from rpropx._core.step_size import check_adaptation


def rprop_minus(
    learning_rate: PyTree = 0.01,
    eta_minus: ArrayLike = 0.5,
    eta_plus: ArrayLike = 1.2,
    min_step_size: ArrayLike | None = None,
    max_step_size: ArrayLike | None = None,
    *,
    grad_threshold: ArrayLike = 0.0,
    bounds: Bounds | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Rprop without backtracking, also named `rprop94`.

    Each coordinate moves by −sign(g)·Δ. Its step size Δ grows by η⁺ while the gradient g keeps its
    sign, and shrinks by η⁻ when the sign flips.

    For full batches only: noise collapses the step sizes. For mini-batches use `minibatch_rprop`;
    docs/choosing.md compares the optimizers.

    Args:
        learning_rate: The first step size: a number, or a pytree like the parameters.
        eta_minus: η⁻, in (0, 1). Shrinks a step size when its gradient changes sign.
        eta_plus: η⁺, above 1. Grows a step size when its gradient keeps its sign.
        min_step_size: The floor of a step size. `None` follows the parameter: a few units in its
            last place.
        max_step_size: The ceiling of a step size. `None` only keeps it finite.
        grad_threshold: Partial derivatives smaller than this in magnitude count as 0.
        bounds: `(lower, upper)`, each a number, array, pytree or `None`.

    Examples:
        >>> import jax.numpy as jnp, optax, rpropx
        >>> optimizer, x = rpropx.rprop_minus(0.1), jnp.zeros(())
        >>> state = optimizer.init(x)
        >>> for grad in [1.0, -1.0, -1.0]:
        ...     update, state = optimizer.update(jnp.array(grad), state, x)
        ...     x = optax.apply_updates(x, update)
        ...     print(f"{update + 0:.4f}")
        -0.1000
        0.0500
        0.0600

    References:
        Riedmiller, "Advanced supervised learning in multi-layer perceptrons: from backpropagation
        to adaptive learning algorithms", Computer Standards & Interfaces 16, 1994.
    """
    settings = _rprop_settings(
        learning_rate, eta_minus, eta_plus, min_step_size, max_step_size, grad_threshold, bounds
    )
    return Optimizer.of(
        Elementwise(name="rprop_minus", on_flip=keep_stepping, needs_value=False, **settings)
    )


def rprop_plus(
    learning_rate: PyTree = 0.01,
    eta_minus: ArrayLike = 0.5,
    eta_plus: ArrayLike = 1.2,
    min_step_size: ArrayLike | None = None,
    max_step_size: ArrayLike | None = None,
    *,
    grad_threshold: ArrayLike = 0.0,
    bounds: Bounds | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Rprop with backtracking, also named `rprop93`.

    As `rprop_minus`, but a coordinate whose gradient flips takes its last step back and forgets
    the sign.

    For full batches only: noise collapses the step sizes. For mini-batches use `minibatch_rprop`;
    docs/choosing.md compares the optimizers.

    Args:
        learning_rate: The first step size: a number, or a pytree like the parameters.
        eta_minus: η⁻, in (0, 1). Shrinks a step size when its gradient changes sign.
        eta_plus: η⁺, above 1. Grows a step size when its gradient keeps its sign.
        min_step_size: The floor of a step size. `None` follows the parameter: a few units in its
            last place.
        max_step_size: The ceiling of a step size. `None` only keeps it finite.
        grad_threshold: Partial derivatives smaller than this in magnitude count as 0.
        bounds: `(lower, upper)`, each a number, array, pytree or `None`.

    Examples:
        >>> import jax.numpy as jnp, optax, rpropx
        >>> optimizer, x = rpropx.rprop_plus(0.1), jnp.zeros(())
        >>> state = optimizer.init(x)
        >>> for grad in [1.0, -1.0, -1.0]:
        ...     update, state = optimizer.update(jnp.array(grad), state, x)
        ...     x = optax.apply_updates(x, update)
        ...     print(f"{update + 0:.4f}")
        -0.1000
        0.1000
        0.0500

    References:
        Riedmiller and Braun, "A direct adaptive method for faster backpropagation learning: the
        RPROP algorithm", IEEE International Conference on Neural Networks, 1993.
    """
    settings = _rprop_settings(
        learning_rate, eta_minus, eta_plus, min_step_size, max_step_size, grad_threshold, bounds
    )
    return Optimizer.of(
        Elementwise(name="rprop_plus", on_flip=backtrack, needs_value=False, **settings)
    )


def irprop_minus(
    learning_rate: PyTree = 0.01,
    eta_minus: ArrayLike = 0.5,
    eta_plus: ArrayLike = 1.2,
    min_step_size: ArrayLike | None = None,
    max_step_size: ArrayLike | None = None,
    *,
    grad_threshold: ArrayLike = 0.0,
    bounds: Bounds | None = None,
) -> optax.GradientTransformationExtraArgs:
    """iRprop−, also named `rprop99d`. This is the rule of `torch.optim.Rprop`.

    As `rprop_minus`, but a coordinate whose gradient flips rests for one update and forgets the
    sign.

    For full batches only: noise collapses the step sizes. For mini-batches use `minibatch_rprop`;
    docs/choosing.md compares the optimizers.

    Args:
        learning_rate: The first step size: a number, or a pytree like the parameters.
        eta_minus: η⁻, in (0, 1). Shrinks a step size when its gradient changes sign.
        eta_plus: η⁺, above 1. Grows a step size when its gradient keeps its sign.
        min_step_size: The floor of a step size. `None` follows the parameter: a few units in its
            last place.
        max_step_size: The ceiling of a step size. `None` only keeps it finite.
        grad_threshold: Partial derivatives smaller than this in magnitude count as 0.
        bounds: `(lower, upper)`, each a number, array, pytree or `None`.

    Examples:
        >>> import jax.numpy as jnp, optax, rpropx
        >>> optimizer, x = rpropx.irprop_minus(0.1), jnp.zeros(())
        >>> state = optimizer.init(x)
        >>> for grad in [1.0, 1.0, -1.0, -1.0]:
        ...     update, state = optimizer.update(jnp.array(grad), state, x)
        ...     x = optax.apply_updates(x, update)
        ...     print(f"{update + 0:.4f}")
        -0.1000
        -0.1200
        0.0000
        0.0600

    References:
        Igel and Hüsken, "Empirical evaluation of the improved Rprop learning algorithms",
        Neurocomputing 50, 2003.
    """
    settings = _rprop_settings(
        learning_rate, eta_minus, eta_plus, min_step_size, max_step_size, grad_threshold, bounds
    )
    return Optimizer.of(
        Elementwise(name="irprop_minus", on_flip=rest, needs_value=False, **settings)
    )


def irprop_plus(
    learning_rate: PyTree = 0.01,
    eta_minus: ArrayLike = 0.5,
    eta_plus: ArrayLike = 1.2,
    min_step_size: ArrayLike | None = None,
    max_step_size: ArrayLike | None = None,
    *,
    grad_threshold: ArrayLike = 0.0,
    bounds: Bounds | None = None,
) -> optax.GradientTransformationExtraArgs:
    """iRprop+, also named `rprop99`. `update` needs the loss as `value=`.

    A coordinate whose gradient flips takes its last step back if the loss rose, and rests
    otherwise.

    For full batches only: noise collapses the step sizes. For mini-batches use `minibatch_rprop`;
    docs/choosing.md compares the optimizers.

    Args:
        learning_rate: The first step size: a number, or a pytree like the parameters.
        eta_minus: η⁻, in (0, 1). Shrinks a step size when its gradient changes sign.
        eta_plus: η⁺, above 1. Grows a step size when its gradient keeps its sign.
        min_step_size: The floor of a step size. `None` follows the parameter: a few units in its
            last place.
        max_step_size: The ceiling of a step size. `None` only keeps it finite.
        grad_threshold: Partial derivatives smaller than this in magnitude count as 0.
        bounds: `(lower, upper)`, each a number, array, pytree or `None`.

    Examples:
        >>> import jax.numpy as jnp, optax, rpropx
        >>> optimizer, x = rpropx.irprop_plus(0.1), jnp.zeros(())
        >>> state = optimizer.init(x)
        >>> for grad, value in [(1.0, 5.0), (1.0, 1.0), (-1.0, 2.0)]:
        ...     update, state = optimizer.update(jnp.array(grad), state, x, value=value)
        ...     x = optax.apply_updates(x, update)
        ...     print(f"{update + 0:.4f}")
        -0.1000
        -0.1200
        0.1200

    References:
        Igel and Hüsken, "Empirical evaluation of the improved Rprop learning algorithms",
        Neurocomputing 50, 2003.
    """
    settings = _rprop_settings(
        learning_rate, eta_minus, eta_plus, min_step_size, max_step_size, grad_threshold, bounds
    )
    return Optimizer.of(
        Elementwise(name="irprop_plus", on_flip=backtrack_if_worse, needs_value=True, **settings)
    )


def irprop_plus_full(
    learning_rate: PyTree = 0.01,
    eta_minus: ArrayLike = 0.5,
    eta_plus: ArrayLike = 1.2,
    min_step_size: ArrayLike | None = None,
    max_step_size: ArrayLike | None = None,
    *,
    grad_threshold: ArrayLike = 0.0,
    bounds: Bounds | None = None,
) -> optax.GradientTransformationExtraArgs:
    """iRprop+ with full backtracking. `update` needs the loss as `value=`.

    If the loss is above that of the last accepted point, the whole step is undone, coordinates
    that flipped shrink, and a new step follows. If that would repeat the rejected step, all shrink.
    A loss that the gradient keeps contradicting rejects a step only if the gradient agrees. Pass
    `params` if anything else moves them.

    For full batches only: noise collapses the step sizes. For mini-batches use `minibatch_rprop`;
    docs/choosing.md compares the optimizers.

    Args:
        learning_rate: The first step size: a number, or a pytree like the parameters.
        eta_minus: η⁻, in (0, 1). Shrinks a step size when its gradient changes sign.
        eta_plus: η⁺, above 1. Grows a step size when its gradient keeps its sign.
        min_step_size: The floor of a step size. `None` follows the parameter: a few units in its
            last place.
        max_step_size: The ceiling of a step size. `None` only keeps it finite.
        grad_threshold: Partial derivatives smaller than this in magnitude count as 0.
        bounds: `(lower, upper)`, each a number, array, pytree or `None`.

    Examples:
        >>> import jax.numpy as jnp, optax, rpropx
        >>> optimizer, x = rpropx.irprop_plus_full(0.1), jnp.zeros(())
        >>> state = optimizer.init(x)
        >>> for grad, value in [(1.0, 1.0), (-1.0, 2.0), (1.0, 3.0)]:
        ...     update, state = optimizer.update(jnp.array(grad), state, x, value=value)
        ...     x = optax.apply_updates(x, update)
        ...     print(f"{update + 0:.4f}")
        -0.1000
        0.1500
        -0.1000

    References:
        Igel, Heidrich-Meisner and Glasmachers, "Shark", Journal of Machine Learning Research 9,
        2008, where it is `IRpropPlusFull`.
    """
    settings = _rprop_settings(
        learning_rate, eta_minus, eta_plus, min_step_size, max_step_size, grad_threshold, bounds
    )
    return Optimizer.of(FullBacktracking(name="irprop_plus_full", needs_value=True, **settings))


def adpbp90a(
    learning_rate: PyTree = 0.1,
    eta_minus: ArrayLike = 0.7,
    eta_plus: ArrayLike = 1.2,
    momentum: ArrayLike = 0.5,
    *,
    bounds: Bounds | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adaptive backpropagation that undoes a bad step and steps on. Needs `params` and `value=`.

    A step is v ← g + momentum·v and d = −η·v, with one rate η per coordinate that Rprop's sign rule
    adapts. If the loss rose, the last step is undone first. A loss that the gradient keeps
    contradicting is treated as in `adpbp90b`.

    For full batches only: noise collapses the step sizes. For mini-batches use `minibatch_rprop`;
    docs/choosing.md compares the optimizers.

    Args:
        learning_rate: The first rate η: a number, or a pytree like the parameters.
        eta_minus: η⁻, in (0, 1). Shrinks a rate when its gradient changes sign.
        eta_plus: η⁺, above 1. Grows a rate when its gradient keeps its sign.
        momentum: The weight of the old velocity, in [0, 1).
        bounds: `(lower, upper)`, each a number, array, pytree or `None`.

    Examples:
        >>> import jax.numpy as jnp, optax, rpropx
        >>> optimizer, x = rpropx.adpbp90a(0.1), jnp.zeros(())
        >>> state = optimizer.init(x)
        >>> for grad, value in [(1.0, 3.0), (1.0, 2.0), (-1.0, 5.0)]:
        ...     update, state = optimizer.update(jnp.array(grad), state, x, value=value)
        ...     x = optax.apply_updates(x, update)
        ...     print(f"{update + 0:.4f}")
        -0.1000
        -0.1800
        0.2010

    References:
        Silva and Almeida, "Speeding up backpropagation", Advanced Neural Computers, 1990.
    """
    settings = _adpbp_settings(learning_rate, eta_minus, eta_plus, momentum, bounds)
    return Optimizer.of(AdpBP90a(name="adpbp90a", needs_value=True, **settings))


def adpbp90b(
    learning_rate: PyTree = 0.1,
    eta_minus: ArrayLike = 0.7,
    eta_plus: ArrayLike = 1.2,
    momentum: ArrayLike = 0.5,
    *,
    tolerance: ArrayLike = 1e-4,
    bounds: Bounds | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adaptive backpropagation that undoes a bad step and waits. Needs `params` and `value=`.

    As `adpbp90a`, but if the loss exceeds the last accepted one by more than `tolerance`, the
    update only undoes the last step. The call after that is always accepted. A loss that the
    gradient keeps contradicting rejects a step only if the gradient agrees.

    For full batches only: noise collapses the step sizes. For mini-batches use `minibatch_rprop`;
    docs/choosing.md compares the optimizers.

    Args:
        learning_rate: The first rate η: a number, or a pytree like the parameters.
        eta_minus: η⁻, in (0, 1). Shrinks a rate when its gradient changes sign.
        eta_plus: η⁺, above 1. Grows a rate when its gradient keeps its sign.
        momentum: The weight of the old velocity, in [0, 1).
        tolerance: The rise of the loss that is still accepted, at least 0.
        bounds: `(lower, upper)`, each a number, array, pytree or `None`.

    Examples:
        >>> import jax.numpy as jnp, optax, rpropx
        >>> optimizer, x = rpropx.adpbp90b(0.1), jnp.zeros(())
        >>> state = optimizer.init(x)
        >>> for grad, value in [(1.0, 3.0), (1.0, 2.0), (-1.0, 5.0), (1.0, 2.0)]:
        ...     update, state = optimizer.update(jnp.array(grad), state, x, value=value)
        ...     x = optax.apply_updates(x, update)
        ...     print(f"{update + 0:.4f}")
        -0.1000
        -0.1800
        0.1800
        -0.1029

    References:
        Silva and Almeida, "Acceleration techniques for the backpropagation algorithm", Neural
        Networks: EURASIP Workshop, 1990.
    """
    settings = _adpbp_settings(learning_rate, eta_minus, eta_plus, momentum, bounds)
    tolerance = checks.non_negative("tolerance", tolerance, fix="Try 1e-4.")
    return Optimizer.of(
        AdpBP90b(name="adpbp90b", needs_value=True, tolerance=tolerance, **settings)
    )


def scale_by_rprop_minus(
    learning_rate: PyTree = 0.01,
    eta_minus: ArrayLike = 0.5,
    eta_plus: ArrayLike = 1.2,
    min_step_size: ArrayLike | None = None,
    max_step_size: ArrayLike | None = None,
    *,
    grad_threshold: ArrayLike = 0.0,
) -> optax.GradientTransformationExtraArgs:
    """`rprop_minus` without the minus sign, for chains that end in `optax.scale_by_learning_rate`.

    It takes the arguments of `rprop_minus` except `bounds`, which a later rescaling would defeat.

    Examples:
        >>> import jax.numpy as jnp, optax, rpropx
        >>> descent = rpropx.scale_by_rprop_minus(0.1)
        >>> optimizer, x = optax.chain(descent, optax.scale_by_learning_rate(0.5)), jnp.zeros(())
        >>> state = optimizer.init(x)
        >>> for grad in [1.0, -1.0]:
        ...     update, state = optimizer.update(jnp.array(grad), state, x)
        ...     x = optax.apply_updates(x, update)
        ...     print(f"{update + 0:.4f}")
        -0.0500
        0.0250
    """
    settings = _rprop_settings(
        learning_rate, eta_minus, eta_plus, min_step_size, max_step_size, grad_threshold
    )
    return Optimizer.of(
        Elementwise(
            name="scale_by_rprop_minus",
            on_flip=keep_stepping,
            uphill=True,
            needs_value=False,
            **settings,
        )
    )


def scale_by_irprop_minus(
    learning_rate: PyTree = 0.01,
    eta_minus: ArrayLike = 0.5,
    eta_plus: ArrayLike = 1.2,
    min_step_size: ArrayLike | None = None,
    max_step_size: ArrayLike | None = None,
    *,
    grad_threshold: ArrayLike = 0.0,
) -> optax.GradientTransformationExtraArgs:
    """`irprop_minus` without the minus sign, for chains that end in `optax.scale_by_learning_rate`.

    It takes the arguments of `irprop_minus` except `bounds`, which a later rescaling would defeat.

    Examples:
        >>> import jax.numpy as jnp, optax, rpropx
        >>> descent = rpropx.scale_by_irprop_minus(0.1)
        >>> optimizer, x = optax.chain(descent, optax.scale_by_learning_rate(0.5)), jnp.zeros(())
        >>> state = optimizer.init(x)
        >>> for grad in [1.0, -1.0]:
        ...     update, state = optimizer.update(jnp.array(grad), state, x)
        ...     x = optax.apply_updates(x, update)
        ...     print(f"{update + 0:.4f}")
        -0.0500
        0.0000
    """
    settings = _rprop_settings(
        learning_rate, eta_minus, eta_plus, min_step_size, max_step_size, grad_threshold
    )
    return Optimizer.of(
        Elementwise(
            name="scale_by_irprop_minus", on_flip=rest, uphill=True, needs_value=False, **settings
        )
    )


def _rprop_settings(
    learning_rate: PyTree,
    eta_minus: Any,
    eta_plus: Any,
    min_step_size: Any,
    max_step_size: Any,
    grad_threshold: Any,
    bounds: Bounds | None = None,
) -> dict[str, Any]:
    """The checked arguments that all Rprops share, as the fields of their rules."""
    adaptation = check_adaptation(eta_minus, eta_plus, min_step_size, max_step_size)
    learning_rate = checks.learning_rate(
        learning_rate,
        min_step_size=adaptation.min_step_size,
        max_step_size=adaptation.max_step_size,
    )
    threshold = checks.non_negative(
        "grad_threshold", grad_threshold, fix="Pass 0 to use every gradient."
    )
    return {
        "learning_rate": learning_rate,
        "adaptation": adaptation,
        # A plain 0 becomes `None`, so that the default compiles no comparison.
        "grad_threshold": None if isinstance(threshold, float) and threshold == 0 else threshold,
        "bounds": check_bounds(bounds),
    }


def _adpbp_settings(
    learning_rate: PyTree, eta_minus: Any, eta_plus: Any, momentum: Any, bounds: Bounds | None
) -> dict[str, Any]:
    """The checked arguments that both AdpBPs share, as the fields of their rules."""
    return {
        "learning_rate": checks.learning_rate(learning_rate),
        "bounds": check_bounds(bounds),
        "adaptation": check_adaptation(eta_minus, eta_plus),
        "momentum": checks.number(
            "momentum", momentum, is_valid=lambda x: 0 <= x < 1, must_be="in [0, 1)", fix="Try 0.5."
        ),
    }
