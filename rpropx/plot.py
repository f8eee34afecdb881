"""Pictures of runs that `minimize(..., history=True)` recorded. Needs matplotlib.

Each function draws on `ax`, or on a new figure, and returns the axes. Where one takes several runs,
pass a result, a list of results, or a dict from legend labels to results. A result of `jax.vmap`
counts as a list.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from rpropx._core.leaves import Layout, trainable_zeros
from rpropx._minimize.history import History, trim
from rpropx._minimize.result import Result

if TYPE_CHECKING:
    import matplotlib.axes

__all__ = ["losses", "paths", "step_sizes"]

type Axes = matplotlib.axes.Axes
type Runs = Result | Sequence[Result] | Mapping[str, Result]


def losses(
    results: Runs, *, baseline: float = 0.0, aux: bool = False, ax: Axes | None = None
) -> Axes:
    """The best loss so far against the number of steps, with any validation loss as dots.

    The axis is logarithmic unless a loss is below `baseline`.

    Args:
        results: One run or several.
        baseline: Subtracted from each loss. Pass the minimum to see the last digits converge.
        aux: Whether to draw the scalars of the auxiliary output too, such as the terms of the loss.
        ax: The axes to draw on.

    Examples:
        >>> import rpropx
        >>> result = rpropx.minimize(lambda x: (x - 1) ** 2, 0.0, history=True)
        >>> rpropx.plot.losses({"accelerated_rprop": result}).get_yscale()
        'log'
    """
    runs, ax = _histories(results), _axes(ax)
    curves: list[Any] = []
    for label, history in runs:
        curves.append(np.fmin.accumulate(history.value.astype(float)) - baseline)
        [line] = ax.plot(curves[-1], label=label)
        prefix = "" if label is None else f"{label}: "
        if history.validation is not None:
            [steps] = np.nonzero(~np.isnan(np.asarray(history.validation)))
            curves.append(history.validation[steps] - baseline)
            ax.plot(steps, curves[-1], ".:", color=line.get_color(), label=prefix + "validation")
        for path, column in jax.tree.leaves_with_path(history.aux if aux else None):
            curves.append(column.astype(float))
            name = jax.tree_util.keystr(path, simple=True, separator=".") or "aux"
            ax.plot(curves[-1], "--", linewidth=1, label=prefix + name)
    values = np.concatenate(curves)
    if np.any(values > 0) and not np.any(values < 0):
        ax.set_yscale("log")
    title = "best loss so far" if len(curves) == len(runs) else "loss"
    ax.set(xlabel="step", ylabel=title + (f" − {baseline:.6g}" if baseline else ""))
    return _with_legend(ax)


def paths(
    fun: Callable[[Any], Any],
    results: Runs,
    *,
    xlim: tuple[float, float] | None = None,
    ylim: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The points that each run evaluated, over the contours of a loss of two coordinates.

    A cross marks each point from which the optimizer took its step back, wholly or in part.

    Args:
        fun: The loss, as a function of the parameters alone.
        results: One run or several. Their parameters are any pytree of two real numbers, or one
            complex number.
        xlim: The range of the first coordinate. By default it covers the paths.
        ylim: Likewise of the second.
        ax: The axes to draw on.
    """
    runs = _histories(results)
    if any(history.params.shape[1] != 2 for _, history in runs):
        raise ValueError("`paths` needs runs on exactly two coordinates. For more, use `losses`.")
    points = np.concatenate([history.params for _, history in runs])
    points = points[np.isfinite(points).all(1)]
    xlim, ylim = xlim or _padded(points[:, 0]), ylim or _padded(points[:, 1])
    ax = _axes(ax)
    (_, first), *_ = _labelled(results)
    _contours(ax, fun, first.params, xlim, ylim)
    for label, history in runs:
        [line] = ax.plot(*history.params.T, ".-", linewidth=1, markersize=3, label=label)
        ax.plot(*history.params[history.undone].T, "x", color=line.get_color(), markersize=7)
    ax.plot(*np.array([history.params[0] for _, history in runs]).T, "ko", label="start")
    if any(history.undone.any() for _, history in runs):
        ax.plot([], [], "kx", label="step undone")
    ax.set(xlim=xlim, ylim=ylim, xlabel="first coordinate", ylabel="second coordinate")
    return _with_legend(ax)


def step_sizes(result: Result, *, ax: Axes | None = None) -> Axes:
    """The median, the middle half and the range of one run's step sizes against the step.

    For more than 64 coordinates these are of the 64 that the history samples.
    """
    (_, history), *others = _histories(result)
    sizes = history.step_sizes
    if others or sizes is None:
        raise ValueError("`step_sizes` needs one run, made with one of rpropx's optimizers.")
    ax, steps = _axes(ax), np.arange(len(sizes))
    least, low, median, high, most = np.quantile(sizes, [0, 0.25, 0.5, 0.75, 1], axis=1)
    [line] = ax.plot(steps, median, label="median")
    for edges, alpha, label in [((low, high), 0.35, "middle half"), ((least, most), 0.15, "range")]:
        ax.fill_between(steps, *edges, color=line.get_color(), alpha=alpha, lw=0, label=label)
    ax.set(yscale="log", xlabel="step", ylabel="step size")
    return _with_legend(ax)


def _axes(ax: Axes | None) -> Axes:
    try:
        import matplotlib.pyplot as plt
    except ImportError:
        raise ImportError(
            "`rpropx.plot` needs matplotlib. Run `pip install matplotlib`, or "
            '`pip install ".[plot]"` in a clone of rpropx.'
        ) from None
    return ax or plt.subplots(layout="constrained")[1]


def _labelled(results: Runs) -> list[tuple[Any, Result]]:
    if isinstance(results, Result):
        if np.ndim(results.steps) == 0:
            return [(None, results)]
        batch = jax.device_get(results)
        results = [jax.tree.map(lambda x, i=i: x[i], batch) for i in range(len(batch.steps))]
    if not isinstance(results, Mapping | Sequence) or not results:
        raise TypeError(f"Expected results of `rpropx.minimize`, but got {results!r}.")
    items: Any = results.items() if isinstance(results, Mapping) else [(None, r) for r in results]
    return [
        (None if i > 0 or label is None else str(label), run)
        for label, result in items
        for i, (_, run) in enumerate(_labelled(result))
    ]


def _histories(results: Runs) -> list[tuple[Any, History]]:
    runs = []
    for label, result in _labelled(results):
        if result.history is None:
            raise ValueError("This result has no history. Call `minimize(..., history=True)`.")
        runs.append((label, trim(result.history, int(result.steps))))
    return runs


def _padded(values: np.ndarray) -> tuple[float, float]:
    margin = 0.1 * (np.ptp(values) or 1)
    return values.min() - margin, values.max() + margin


def _contours(ax: Axes, fun: Callable[[Any], Any], params: Any, xlim: Any, ylim: Any) -> None:
    layout = Layout(trainable_zeros(params))

    def loss(point: Any) -> Any:
        pieces = jax.numpy.split(point, len(layout.parts))
        parts = [piece.reshape(x.shape).astype(x.dtype) for piece, x in zip(pieces, layout.parts)]
        return fun(layout.join(parts, others=params))

    x, y = np.meshgrid(*(np.linspace(low, high, 150) for low, high in (xlim, ylim)))
    z = np.asarray(jax.lax.map(loss, np.c_[x.ravel(), y.ravel()], batch_size=150), float)
    z = np.ma.masked_invalid(z).reshape(x.shape)
    # Levels at quantiles show a valley's floor as well as its walls.
    levels = np.unique(np.quantile(z.compressed(), np.linspace(0.06, 0.97, 14) ** 2))
    ax.contour(x, y, z, levels, colors="0.8", linewidths=0.8, linestyles="solid")


def _with_legend(ax: Axes) -> Axes:
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small")
    return ax
