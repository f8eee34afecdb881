"""Physics-informed networks, ODE fits and energies."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from problems.common import Problem, floats, long_run, mlp, mlp_init, mse, tuning


def derivative(u, direction):
    return lambda x: jax.jvp(u, (x,), (jnp.broadcast_to(floats(direction), x.shape),))[1]


def runge_kutta(field, y0, dt, steps):
    def step(y, _):
        a = field(y)
        b = field(y + dt / 2 * a)
        c = field(y + dt / 2 * b)
        y = y + dt / 6 * (a + 2 * b + 2 * c + field(y + dt * c))
        return y, y

    return lax.scan(step, y0, length=steps)[1]


@long_run
@tuning
def poisson_pinn():
    x = floats(np.linspace(-1, 1, 64))[:, None]

    def loss(p):
        def u(x):
            return mlp(p, x)

        residual = derivative(derivative(u, 1), 1)(x) + 4 * np.pi**2 * jnp.sin(2 * np.pi * x)
        return mse(residual) / 100 + (u(x[::63]) ** 2).sum()

    return Problem(mlp_init([1, 20, 20, 1]), loss)


@long_run
@tuning
def burgers_pinn():
    inside = floats(np.random.default_rng(0).uniform([-1, 0], [1, 1], (256, 2)))
    line = np.linspace(-1, 1, 32)
    edge = floats(np.r_[np.c_[line, 0 * line], np.c_[np.sign(line), np.abs(line)]])

    def loss(p):
        def u(x):
            return mlp(p, x)[:, 0]

        u_x, u_t = derivative(u, [1, 0]), derivative(u, [0, 1])
        residual = u_t(inside) + u(inside) * u_x(inside) - 0.05 * derivative(u_x, [1, 0])(inside)
        return mse(residual) + mse(u(edge), -jnp.sin(np.pi * edge[:, 0]))

    return Problem(mlp_init([2, 20, 20, 20, 1]), loss)


@tuning
def lotka_volterra():
    def simulate(p):
        a, b, c, d, x, y = (jnp.exp(p[name]) for name in "abcdxy")

        def field(z):
            return jnp.stack([a - b * jnp.exp(z[1]), d * jnp.exp(z[0]) - c])

        return runge_kutta(field, jnp.log(jnp.stack([x, y])), 0.15, 40)

    truth = dict(zip("abcdxy", floats(np.log([1.5, 1, 2, 0.7, 1.5, 1]))))
    data = simulate(truth) + floats(np.random.default_rng(0).normal(0, 0.05, (40, 2)))
    return Problem(
        lambda k: dict(zip("abcdxy", 0.2 * jax.random.normal(k, (6,)))),
        lambda p: mse(simulate(p), data),
    )


@tuning
def spring_lattice():
    """A hanging net of stiff springs, held at its top row."""
    rest = floats(np.stack(np.meshgrid(np.arange(12), -np.arange(12)), -1))

    def loss(shift):
        x = rest + jnp.concatenate([jnp.zeros((1, 12, 2)), shift])
        lengths = [jnp.linalg.norm(jnp.diff(x, axis=axis), axis=-1) for axis in (0, 1)]
        return sum(50 * ((n - 1) ** 2).sum() for n in lengths) + (shift @ floats([0.1, 0.3])).sum()

    return Problem(lambda k: 0.05 * jax.random.normal(k, (11, 12, 2)), loss)


@long_run
@tuning
def helmholtz_pinn():
    x = floats(np.random.default_rng(0).uniform(-1, 1, (256, 2)))
    source = (1 - 5 * np.pi**2) * jnp.sin(np.pi * x[:, 0]) * jnp.sin(2 * np.pi * x[:, 1])

    def loss(p):
        def u(x):
            return mlp(p, x)[:, 0] * (1 - x**2).prod(1)

        laplacian = sum(derivative(derivative(u, e), e)(x) for e in np.eye(2))
        return mse(laplacian + u(x), source)

    return Problem(mlp_init([2, 24, 24, 1]), loss)


@long_run
@tuning
def neural_ode():
    starts = floats(np.random.default_rng(0).uniform(-2, 2, (16, 2)))

    def pendulum(z):
        return jnp.c_[z[:, 1], -jnp.sin(z[:, 0]) - 0.2 * z[:, 1]]

    data = runge_kutta(pendulum, starts, 0.25, 12)
    return Problem(
        mlp_init([2, 24, 2]),
        lambda p: mse(runge_kutta(lambda z: mlp(p, z), starts, 0.25, 12), data),
    )


@tuning
def obstacle_membrane():
    x, y = np.meshgrid(*[np.linspace(-1, 1, 40)] * 2)
    obstacle = floats(0.5 - 3 * ((x - 0.2) ** 2 + 2 * y**2))

    def loss(height):
        u = jnp.pad(height, 1) * 20
        return jnp.sqrt(1 + jnp.diff(u, axis=0)[:, 1:] ** 2 + jnp.diff(u, axis=1)[1:] ** 2).mean()

    return Problem(lambda k: 0.5 + 0.01 * jax.random.uniform(k, x.shape), loss, (obstacle, None))
