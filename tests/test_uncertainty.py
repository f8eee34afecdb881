"""Standard errors, against statsmodels and closed forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import slow

import rpropx

QUICK_COMPILE = True
minimize = functools.partial(rpropx.minimize, optimizer=rpropx.irprop_plus())


def logit(w, x, y):
    return optax.sigmoid_binary_cross_entropy(x @ w, y).sum()


def poisson(w, x, y):
    return (jnp.exp(x @ w) - y * (x @ w)).sum()


def probit(w, x, y):
    return -jax.scipy.stats.norm.logcdf((2 * y - 1) * (x @ w)).sum()


@slow
@pytest.mark.parametrize(
    ("data", "model", "nll"),
    [("spector", "Logit", logit), ("cpunish", "Poisson", poisson), ("fair", "Probit", probit)],
)
def test_standard_errors_equal_those_of_statsmodels(data, model, nll, x64):
    import statsmodels.api as sm

    table = getattr(sm.datasets, data).load_pandas()
    x, y = sm.add_constant(table.exog).to_numpy(), table.endog.to_numpy()
    y = y if model == "Poisson" else 1.0 * (y > 0)
    expected = getattr(sm, model)(y, x).fit(disp=False, maxiter=200)

    result = rpropx.minimize(nll, np.zeros(x.shape[1]), args=(x, y))
    found = rpropx.uncertainty(nll, result, args=(x, y))
    np.testing.assert_allclose(result.params, expected.params, rtol=1e-5)
    np.testing.assert_allclose(found.standard_errors, expected.bse, rtol=1e-5)
    np.testing.assert_allclose(found.covariance, expected.cov_params(), rtol=1e-4)


RNG = np.random.default_rng(0)
X = np.float32(RNG.standard_normal((40, 3)) + 0.5)
Y = np.float32(X @ [1, -2, 0.5] + RNG.standard_normal(40))


def squares(p, x, y):
    return ((x @ p["w"] + p["offset"] - y) ** 2).sum() / 2, p["used"]


def fit(x=X, y=Y, lower=-9.0, frozen=(False,) * 3, **options):
    """One program serves all fits. The offset is frozen as a whole."""
    x0 = {"offset": 0.0, "used": True, "w": np.ones(3)}
    frozen = {"offset": True, "used": False, "w": np.array(frozen)}
    options |= dict(args=(x, Y), has_aux=True, bounds=(lower, None), frozen=frozen)
    return rpropx.uncertainty(squares, minimize(squares, x0, **options), args=(x, y))


def errors_of(columns):
    return np.sqrt(np.diag(np.linalg.inv(columns.T @ columns)))


def test_linear_regression_has_its_closed_form():
    found = fit()
    assert found.is_valid and "is identified" in found.message
    assert found.standard_errors["offset"] == 0 and found.standard_errors["used"] is None
    np.testing.assert_allclose(found.standard_errors["w"], errors_of(X), rtol=1e-4)
    expected = np.pad(np.linalg.inv(X.T @ X), (1, 0))
    np.testing.assert_allclose(found.covariance, expected, rtol=1e-3)


def test_a_bound_is_named_and_a_frozen_entry_is_exact():
    first, last = errors_of(X[:, ::2])
    bounded, frozen = fit(lower=-1.0), fit(frozen=(False, True, False))
    np.testing.assert_allclose(bounded.standard_errors["w"], [first, np.nan, last], rtol=1e-4)
    np.testing.assert_allclose(frozen.standard_errors["w"], [first, 0, last], rtol=1e-4)
    assert "bound" in bounded.message and "params['w'][1]" in bounded.message
    assert bounded.on_bound["w"].tolist() == [False, True, False] and "params" not in frozen.message


def test_what_the_data_do_not_identify_is_named():
    found = fit(x=X[:, [0, 1, 1]] * np.float32([1, 1, 3]))
    expected = [errors_of(X[:, :2])[0], np.inf, np.inf]
    np.testing.assert_allclose(found.standard_errors["w"], expected, rtol=1e-3)
    assert found.unidentified["w"].tolist() == [False, True, True]
    assert "Not identified by the data, at this precision: params['w'][1], p" in found.message


@slow
@pytest.mark.parametrize("columns", [[0, 1, 2, 3, 4, 6], [0, 1, 5, 6]])
def test_a_curvature_that_is_lost_in_rounding_shrinks_no_other_error(columns):
    """Longley's years are nearly a constant, and most other columns nearly follow them."""
    import statsmodels.api as sm

    table = sm.datasets.longley.load()
    x, y = sm.add_constant(table.exog).to_numpy()[:, columns], table.endog.to_numpy()
    expected = sm.OLS(y, x).fit()

    def nll(w, x, y):
        return ((x @ w - y) ** 2).sum() / 2 / float(expected.scale)

    found = rpropx.uncertainty(nll, rpropx.minimize(nll, expected.params, args=(x, y)), (x, y))
    ratios = np.asarray(found.standard_errors) / expected.bse
    assert found.is_valid and (np.isinf(ratios) | (np.abs(ratios - 1) < 0.05)).all()


def test_no_errors_away_from_a_minimum():
    for found in (fit(max_steps=3), fit(y=2 * Y)):
        assert not found.is_valid and "not ended at a minimum" in found.message
        assert np.isnan(found.standard_errors["w"]).all()


TIMES = np.linspace(0, 4, 40)


@slow
def test_a_product_in_raw_units_is_unidentified_under_jit_and_vmap():
    def nll(p, y):
        return ((p[0] * p[1] * jnp.exp(-1e6 * p[2] * TIMES) - y) ** 2).sum() / 2 / 0.05**2

    def errors(y):
        result = minimize(nll, jnp.array([1, 3, 1e-6]), args=(y,), optimizer=None)
        return result.params, rpropx.uncertainty(nll, result, args=(y,))

    data = 2 * np.exp(-0.6 * TIMES) + np.random.default_rng(0).normal(0, 0.05, (200, 40))
    params, found = jax.jit(jax.vmap(errors))(data)
    assert found.is_valid.mean() > 0.97 and found.covariance.shape == (200, 3, 3)
    valid = found.standard_errors[found.is_valid]
    assert np.isinf(valid[:, :2]).all() and "params[0], params[1]." in found.message
    np.testing.assert_allclose(valid[:, 2], params[:, 2].std(), rtol=0.2)


def test_mistakes():
    def result(x0):
        return minimize(lambda x: jnp.abs(x).sum(), x0)

    with pytest.raises(TypeError, match="what `minimize` returned"):
        rpropx.uncertainty(jnp.sum, np.ones(2))
    with pytest.raises(TypeError, match="real parameters"):
        jax.eval_shape(lambda z: rpropx.uncertainty(jnp.abs, result(z)), 1j)
    with pytest.raises(ValueError, match="inside the `vmap`"):
        jax.eval_shape(lambda x: rpropx.uncertainty(jnp.abs, jax.vmap(result)(x)), jnp.ones(2))
