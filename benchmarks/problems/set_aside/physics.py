"""Physics-informed networks and an ODE fit."""

import jax
import jax.numpy as jnp
import numpy as np

from problems.common import Problem, floats, held_out, long_run, mlp, mlp_init, mse
from problems.physics import derivative, runge_kutta


@long_run
@held_out
def fisher_pinn():
    """A travelling front of the Fisher-KPP equation, u_t = u_xx + 6u(1 − u)."""
    rng = np.random.default_rng(0)
    inside = floats(rng.uniform([-3, 0], [5, 1], (200, 2)))
    line = np.linspace(0, 1, 16)
    edge = np.r_[
        np.c_[8 * line - 3, 0 * line], np.c_[0 * line - 3, line], np.c_[0 * line + 5, line]
    ]
    edge, exact = floats(edge), floats((1 + np.exp(edge @ [1, -5])) ** -2)

    def loss(p):
        def u(x):
            return mlp(p, (x - floats([1, 0.5])) / floats([4, 0.5]))[:, 0]

        u_xx, u_t = derivative(derivative(u, [1, 0]), [1, 0]), derivative(u, [0, 1])
        residual = u_t(inside) - u_xx(inside) - 6 * u(inside) * (1 - u(inside))
        return mse(residual) + mse(u(edge), exact)

    return Problem(mlp_init([2, 20, 20, 1]), loss)


@long_run
@held_out
def kovasznay_pinn():
    """Steady Navier-Stokes flow at a Reynolds number of 20. The outputs are u, v and pressure."""
    viscosity = 1 / 20
    decay = 1 / (2 * viscosity) - np.sqrt(1 / (4 * viscosity**2) + 4 * np.pi**2)
    inside = floats(np.random.default_rng(0).uniform(-0.5, [1, 0.5], (160, 2)))
    line = np.linspace(0, 1, 12)
    x = np.r_[line, line, 0 * line, 0 * line + 1] * 1.5 - 0.5
    y = np.r_[0 * line, 0 * line + 1, line, line] - 0.5
    wake = np.exp(decay * x + 2j * np.pi * y)
    edge, exact = floats(np.c_[x, y]), floats(np.c_[1 - wake.real, decay / (2 * np.pi) * wake.imag])

    def loss(p):
        def flow(x):
            return mlp(p, x)

        u, v, _ = flow(inside).T
        along_x, along_y = (derivative(flow, e)(inside) for e in np.eye(2))
        laplacian = sum(derivative(derivative(flow, e), e)(inside) for e in np.eye(2))
        (u_x, v_x, p_x), (u_y, v_y, p_y), (lap_u, lap_v, _) = along_x.T, along_y.T, laplacian.T
        momentum_x = u * u_x + v * u_y + p_x - viscosity * lap_u
        momentum_y = u * v_x + v * v_y + p_y - viscosity * lap_v
        physics = mse(momentum_x) + mse(momentum_y) + mse(u_x + v_y)
        return physics + mse(flow(edge)[:, :2], exact)

    return Problem(mlp_init([2, 16, 16, 16, 3]), loss)


@long_run
@held_out
def oscillator_inverse_pinn():
    """A damped oscillator's path, friction and stiffness, from 12 observations of the path."""
    t, seen = (floats(np.linspace(-1, 1, n))[:, None] for n in (100, 12))
    path = jnp.exp(-0.7 * (seen + 1)) * jnp.cos(6 * (seen + 1))

    def init(key):
        network = mlp_init([1, 24, 24, 1])(key)
        return {"network": network, "friction": jnp.ones(()), "log_stiffness": floats(3.0)}

    def loss(p):
        def u(t):
            return mlp(p["network"], t)

        velocity = derivative(u, 1)
        force = p["friction"] * velocity(t) + jnp.exp(p["log_stiffness"]) * u(t)
        return 1e-3 * mse(derivative(velocity, 1)(t) + force) + mse(u(seen), path)

    return Problem(init, loss)


@held_out
def seir_epidemic():
    """The rates of an epidemic and its first cases, from daily counts of the infectious."""
    names, population = ("contact", "onset", "recovery", "first_cases"), 1e5

    def infectious(p):
        contact, onset, recovery, first_cases = (jnp.exp(p[name]) for name in names)

        def field(people):
            susceptible, exposed, ill = people
            new = contact * susceptible * ill / population
            return jnp.stack([-new, new - onset * exposed, onset * exposed - recovery * ill])

        start = jnp.stack([population - 2 * first_cases, first_cases, first_cases])
        _, _, ill = runge_kutta(field, start, 1.0, 90).T
        return ill

    truth = dict(zip(names, floats(np.log([0.6, 0.25, 0.15, 20]))))
    counts = floats(np.random.default_rng(0).poisson(np.asarray(infectious(truth))))
    guess = floats(np.log([0.4, 0.4, 0.1, 5]))
    return Problem(
        lambda k: dict(zip(names, guess + 0.1 * jax.random.normal(k, (4,)))),
        lambda p: mse(jnp.log1p(infectious(p)), jnp.log1p(counts)),
    )
