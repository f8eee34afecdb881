import dataclasses
import os
import signal
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import KERNELS, OPTIMIZERS, bowl, each, is_finite, rosenbrock, slow, start

import rpropx
from rpropx import Status, minimize

QUICK_COMPILE = True
OURS = {name: OPTIMIZERS[name]() for name in KERNELS}
EVERY = OURS | {
    "chain": optax.chain(optax.clip(10), rpropx.irprop_plus()),
    "adam": optax.adam(0.02),
    "lbfgs": optax.lbfgs(),
}
# Each call compiles a loop, which takes several times as long with the default optimizer.
DEFAULT_AND_CLASSIC = [
    pytest.param(None, id="default", marks=slow),
    pytest.param(rpropx.irprop_plus(), id="irprop_plus"),
]


def quick_only(quick, names):
    return [pytest.param(name, marks=() if name in quick else slow) for name in names]


def test_returns_the_best_point_with_its_own_value_grad_and_aux():
    options = dict(optimizer=rpropx.irprop_minus(0.1), max_steps=7, has_aux=True)
    result = minimize(lambda x: ((x - 1) ** 2, {"x": x}), 0.0, **options)
    np.testing.assert_allclose(result.state.current, 1.29159, rtol=1e-5)
    np.testing.assert_allclose(result.params, 0.992992, rtol=1e-5)
    assert result.value == (result.params - 1) ** 2
    assert result.grad == 2 * (result.params - 1)
    assert result.aux == {"x": result.params}
    assert (result.steps, result.status, result.success) == (7, Status.STEP_LIMIT, False)


def scaled_rosenbrock(x, scale):
    return scale * rosenbrock(x)


@slow
@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("wide", [False, True])
def test_scale_of_the_loss_does_not_matter(scale, wide, configure):
    configure(jax_enable_x64=wide)
    result = minimize(scaled_rosenbrock, jnp.array([-1.2, 1]), args=(scale,))
    assert result.success and result.status == Status.CONVERGED
    np.testing.assert_allclose(result.params, 1, atol=1e-8 if wide else 1e-3)


def logistic(w):
    rng = np.random.default_rng(0)
    x = jnp.float32(rng.standard_normal((300, 5)))
    return optax.sigmoid_binary_cross_entropy(x @ w, x[:, 0] > rng.standard_normal(300)).mean()


ORDINARY = {
    "minimum at the origin": (lambda x: (x**2).sum() + x[0] * x[1], [1, 2, 0, 0, 3]),
    "large offset": (lambda x: 1e4 + ((x - 1.3) ** 2).sum(), [0] * 5),
    "cancellation": (lambda x: (x * x - 2.2 * x + 1.21).sum(), [0, 5, 0, 0, 0]),
    "quartic": (lambda x: ((x - 1.1) ** 4).sum(), [200] * 5),
    "huge first gradient": (lambda x: jnp.cosh(x - 0.3).sum(), [60] * 5),
    "logistic": (logistic, [0] * 5),
}


def any_ordinary(x, number):
    """One program serves all of `ORDINARY`."""
    return jax.lax.switch(number, [loss for loss, _ in ORDINARY.values()], x)


@slow
@pytest.mark.parametrize("name", ORDINARY)
@pytest.mark.parametrize("optimizer", DEFAULT_AND_CLASSIC)
def test_success_on_ordinary_float32_problems(name, optimizer):
    options = dict(args=(np.int32(list(ORDINARY).index(name)),), optimizer=optimizer)
    result = minimize(any_ordinary, np.array(ORDINARY[name][1]), **options)
    assert result.status == Status.CONVERGED and result.success and result.steps < 1000
    assert jnp.abs(result.grad).max() < 2e-3
    assert minimize(any_ordinary, result.params, **options).success


@slow
def test_gtol():
    loose, tight = (minimize(logistic, jnp.zeros(5), gtol=gtol) for gtol in (1e-2, 1e-30))
    assert loose.status == Status.CONVERGED and jnp.abs(loose.grad).max() <= 1e-2
    assert loose.steps < tight.steps
    assert tight.status == Status.NO_PROGRESS and tight.success


@slow
@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (lambda x: 1e8 + ((x - 1) ** 2).sum(), dict(max_steps=1)),
        (lambda x: 1e-20 * rosenbrock(x), dict(optimizer=optax.sgd(0.1))),
        (rosenbrock, dict(optimizer=optax.set_to_zero())),
        (rosenbrock, dict(max_steps=0)),
        (lambda x: 10 * abs(x[0] - x[1]) + (x.sum() - 9) ** 2 / 9, dict(optimizer=optax.sgd(1e-7))),
    ],
)
def test_no_success_away_from_a_stationary_point(loss, options):
    result = minimize(loss, jnp.array([0.5, 0.5 + 1e-7]), **options)
    assert not result.success and result.status != Status.CONVERGED


FAILURES = {
    "a line": (lambda x: x, Status.DIVERGED),
    "a cap": (lambda x: -(x**2), Status.DIVERGED),
    "an overflow": (lambda x: -jnp.exp(x), Status.DIVERGED),
    "a NaN loss": (lambda x: jnp.log(-x), Status.NON_FINITE),
    "a NaN gradient": (lambda x: x**2 + jnp.sqrt(x - x), Status.NON_FINITE),
    "a NaN downhill": (lambda x: jnp.where(x > 0.3, x, np.nan), Status.NON_FINITE),
}


def any_failure(x, number):
    return jax.lax.switch(number, [loss for loss, _ in FAILURES.values()], x)


@pytest.mark.parametrize("name", FAILURES)
@pytest.mark.parametrize("optimizer", DEFAULT_AND_CLASSIC)
def test_failures_name_their_cause(name, optimizer):
    number, (_, status) = np.int32(list(FAILURES).index(name)), FAILURES[name]
    result = minimize(any_failure, 1.0, args=(number,), optimizer=optimizer)
    assert (result.status, result.success) == (status, False)
    assert is_finite(result.params)
    advice = " The 32-bit precision may be the limit: try float64."
    assert result.message == status.message + (advice if status == Status.NON_FINITE else "")
    assert status.name in repr(result)


@slow
def test_a_learning_rate_that_overflows_the_loss():
    result = minimize(rosenbrock, jnp.zeros(2), optimizer=optax.sgd(1.0))
    assert result.status == Status.DIVERGED and result.value == 1


@each([n for n in KERNELS if "adpbp" not in n and n != "minibatch_rprop"], quick=())
def test_recovers_when_a_cholesky_factor_fails(make):
    t = jnp.linspace(0, 5, 20)
    y = jnp.sin(t) + 0.3 * jnp.float32(np.random.default_rng(0).standard_normal(20))

    def loss(p):
        chol = jnp.linalg.cholesky(
            p[0] * jnp.exp(-((t[:, None] - t) ** 2) / 2) + p[1] * jnp.eye(20)
        )
        a = jax.scipy.linalg.solve_triangular(chol, y, lower=True)
        return a @ a / 2 + jnp.log(jnp.diag(chol)).sum()

    result = minimize(loss, jnp.ones(2), optimizer=make(2.0), history=True)
    assert np.isnan(result.history.value).any()
    # At this slope per relative change, the loss is within its float32 noise of the minimum.
    assert result.success and jnp.abs(result.grad * result.params).max() < 0.02


@pytest.mark.parametrize("name", quick_only(["adam"], EVERY))
def test_bounds_with_any_optimizer(name):
    def loss(p):
        return (p[0] - 2) ** 2 + (p[1] - 0.5) ** 2

    result = minimize(
        loss, jnp.array([0.2, -7]), optimizer=EVERY[name], bounds=(0, 1), history=True
    )
    assert result.history.params.min() == 0 and result.history.params.max() == 1
    assert result.success and result.params[0] == 1
    np.testing.assert_allclose(result.params[1], 0.5, atol=1e-3)


@slow
@pytest.mark.parametrize(
    "x0", [3, {"a": 1j, "b": (2, None, np.zeros(0)), "c": np.array([1, 2])}], ids=str
)
def test_any_start(x0):
    result = minimize(bowl, x0)
    assert result.success and result.value < 1e-9
    assert jax.tree.structure(result.params) == jax.tree.structure(x0)


@slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(dtype):
    result = minimize(bowl, start(dtype))
    assert result.success and result.params["w"].dtype == dtype and result.value < 1e-3


@slow
def test_complex_under_strict_modes():
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.debug_nans(True),
    ):
        result = minimize(lambda z: jnp.abs(z - (1 + 2j)) ** 2, 0j, history=True, bounds=(-3, 3))
    np.testing.assert_allclose(result.params, 1 + 2j, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(fun=lambda x: x), r"scalar.*shape \(2,\)"),
        (dict(fun=lambda x: (x.sum(), 1)), "has_aux=True"),
        (dict(has_aux=True), r"\(loss, aux\)"),
        (dict(fun=3), "`fun`"),
        (dict(optimizer=rpropx.irprop_plus), "Call the factory"),
        (dict(max_steps=-1), "`max_steps`"),
        (dict(max_steps=2.5), "`max_steps`"),
        (dict(gtol=np.nan), "`gtol`"),
        (dict(bounds=(1, 0)), "`bounds`"),
        (dict(bounds=(np.zeros(3), None)), "`bounds`"),
        (dict(state=()), "`state`"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        minimize(**{"fun": jnp.sum, "x0": jnp.ones(2), **options})


@slow
def test_jit_and_vmap_equal_separate_runs():
    def solve(centre):
        return minimize(
            bowl,
            start(),
            args=(centre,),
            optimizer=rpropx.irprop_plus(),
            max_steps=200,
            history=True,
        )

    centres = jnp.array([0.1, 30.0, np.nan])
    batch = jax.jit(jax.vmap(solve))(centres)
    assert batch.message == "2 CONVERGED, 1 NON_FINITE"
    for i, centre in enumerate(centres):
        alone = solve(centre)
        assert (batch.steps[i], batch.status[i]) == (alone.steps, alone.status)
        np.testing.assert_allclose(batch.params["w"][i], alone.params["w"], rtol=1e-5)
        np.testing.assert_allclose(batch.history.value[i, -1], alone.history.value[-1], atol=1e-7)


def test_new_arrays_and_settings_compile_nothing(compilations):
    first, second = ((start(), jnp.float32(c), r) for c, r in ((0.3, 0.1), (-20, 0.2)))
    for x0, centre, rate in (first, second):
        compilations.clear()
        options = dict(optimizer=rpropx.irprop_plus(rate), bounds=(-rate * 1e3, None), history=True)
        assert minimize(bowl, x0, args=(centre,), **options).success
    assert not compilations


@slow
def test_args_and_fun_of_any_kind():
    @dataclasses.dataclass
    class Loss:
        centre: float

        def __call__(self, x, count, mode, weight):
            return weight * (x[:count] - self.centre).sum() ** 2 if mode == "square" else 0.0

    result = minimize(Loss(2.0), jnp.zeros(2), args=(1, "square", 0.5))
    np.testing.assert_allclose(result.params, [2, 0], atol=1e-4)


@slow
@pytest.mark.parametrize("name", ["adpbp90b", "accelerated_in_turn", "minibatch_rprop", "lbfgs"])
def test_continuing_equals_one_run(name):
    def run(x0, steps, state=None):
        return minimize(rosenbrock, x0, optimizer=EVERY[name], max_steps=steps, state=state)

    half, whole = run(jnp.zeros(4), 9), run(jnp.zeros(4), 18)
    rest = run(half.params, 9, half.state)
    chex.assert_trees_all_close(
        (rest.params, rest.state.current), (whole.params, whole.state.current), rtol=1e-4
    )
    with pytest.raises(ValueError, match="shapes"):
        run(jnp.zeros(3), 9, half.state)


def test_history():
    result = minimize(
        lambda x: x**2, 1.0, optimizer=rpropx.irprop_plus(3.0), max_steps=3, history=True
    )
    np.testing.assert_array_equal(result.history.params[:, 0], [1, -2, 1, -0.5])
    np.testing.assert_array_equal(result.history.value, [1, 4, 1, 0.25])
    np.testing.assert_array_equal(result.history.grad_norm, [2, 4, 2, 1])
    np.testing.assert_array_equal(result.history.step_sizes[:, 0], [3, 3, 1.5, 1.5])
    np.testing.assert_array_equal(result.history.undone, [False, True, False, False])
    assert rpropx.step_sizes(result.state) == 1.5


@slow
def test_history_of_a_large_model_is_a_sample():
    x0 = [jnp.arange(5000.0).reshape(50, 100), jnp.arange(5000.0, 6301.0)]
    history = minimize(bowl, x0, optimizer=optax.sgd(0.1), max_steps=2, history=True).history
    np.testing.assert_array_equal(history.params[0], np.arange(64) * 100)
    assert history.step_sizes is None


@pytest.mark.parametrize(
    "transform",
    [pytest.param(lambda f: f, marks=slow), pytest.param(jax.jit, marks=slow), jax.vmap],
    ids=["plain", "jit", "vmap"],
)
def test_progress_bar_closes_at_the_true_count(capsys, transform):
    def solve(x):
        return minimize(bowl, x, optimizer=rpropx.irprop_plus(), progress=True).steps

    steps = transform(solve)(jnp.array([1.0, 9.0])).max()
    jax.effects_barrier()
    assert f"{steps}/{steps} " in capsys.readouterr().err.split("\r")[-1]


def test_progress_without_tqdm(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match="pip install"):
        minimize(bowl, 1.0, progress=True)


ENDLESS = """
import signal, jax.numpy as jnp, optax, rpropx
signal.signal(signal.SIGINT, signal.default_int_handler)
rpropx.minimize(jnp.sum, jnp.zeros(10**5), optimizer=optax.sgd(0.1), max_steps=10**9, progress=True)
"""


@slow
@pytest.mark.skipif(os.name == "nt", reason="needs SIGINT")
def test_ctrl_c_stops_a_run_of_hours():
    with subprocess.Popen(
        [sys.executable, "-c", ENDLESS], stderr=subprocess.PIPE, text=True
    ) as child:
        try:
            seen = 0
            while seen < 4 and (line := child.stderr.readline()):
                seen += "loss=" in line
            child.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in child.communicate(timeout=60)[1]
        finally:
            child.kill()
