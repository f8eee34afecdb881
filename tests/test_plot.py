import subprocess
import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from support import slow

import rpropx
from rpropx import plot

QUICK_COMPILE = True


def loss(p):
    return p["x"] ** 2 + 3 * p["y"] ** 2


def run(x=1.0, optimizer=None, history=True):
    optimizer = optimizer or rpropx.irprop_plus(3.0)
    return rpropx.minimize(
        loss, {"x": x, "y": 1.0}, optimizer=optimizer, max_steps=3, history=history
    )


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def test_losses():
    ax = plt.subplots()[1]
    assert plot.losses({"a": run(), ("b", 2): run(2.0)}, ax=ax) is ax
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["a", "('b', 2)"]
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), [4, 4, 4, 1])
    assert ax.get_yscale() == "log"
    assert plot.losses([run()], baseline=2).get_yscale() == "linear"


def test_paths_mark_the_undone_steps():
    path, crosses, *_ = plot.paths(loss, run()).lines
    np.testing.assert_array_equal(path.get_xdata(), [1, -2, 1, -0.5])
    np.testing.assert_array_equal(crosses.get_xydata(), [[-2, -2]])


@slow
@pytest.mark.parametrize("x0", [1 + 1j, np.ones((1, 2))], ids=["complex", "matrix"])
def test_paths_of_other_shapes(x0):
    def fun(z):
        return (jnp.abs(z) ** 2).sum()

    ax = plot.paths(fun, rpropx.minimize(fun, x0, max_steps=5, history=True), xlim=(-2, 2))
    assert ax.get_xlim() == (-2, 2) and ax.collections


def test_step_sizes():
    np.testing.assert_array_equal(plot.step_sizes(run()).lines[0].get_ydata(), [3, 3, 1.5, 1.5])


@slow
def test_a_batch_of_runs():
    ax = plot.losses({"starts": jax.vmap(run)(jnp.array([1.0, 2.0]))})
    assert [line.get_ydata()[0] for line in ax.lines] == [4, 7]
    assert len(ax.get_legend().get_texts()) == 1


@slow
def test_mistakes():
    with pytest.raises(ValueError, match="history=True"):
        plot.losses(run(history=False))
    with pytest.raises(TypeError, match="results of"):
        plot.losses([1.0])
    with pytest.raises(ValueError, match="rpropx's optimizers"):
        plot.step_sizes(run(optimizer=optax.sgd(0.1)))
    with pytest.raises(ValueError, match="two coordinates"):
        plot.paths(
            jnp.sum,
            rpropx.minimize(
                jnp.sum, jnp.ones(3), optimizer=optax.sgd(1), max_steps=1, history=True
            ),
        )


def test_without_matplotlib(monkeypatch):
    result = run()
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install"):
        plot.losses(result)


def test_importing_rpropx_needs_no_extra():
    program = "import rpropx, sys; assert not {'matplotlib', 'tqdm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
