"""Inverse problems whose parameters are pixels."""

import jax
import jax.numpy as jnp
import numpy as np

from problems.common import Problem, floats, mse, photo, tuning


def total_variation(x):
    slope = jnp.diff(x, axis=0)[:, 1:] ** 2 + jnp.diff(x, axis=1)[1:] ** 2
    return jnp.sqrt(slope + 1e-5).mean()


def grey(image):
    return lambda k: 0.5 + 0.01 * jax.random.normal(k, image.shape)


@tuning
def tv_inpainting():
    image = photo("china.jpg", 64, 2)
    seen = floats(np.random.default_rng(0).random(image.shape) < 0.3)
    return Problem(grey(image), lambda x: mse(seen * (x - image)) + 0.02 * total_variation(x))


@tuning
def large_deblurring():
    image = photo("china.jpg", 320)

    def blur(x):
        x = sum(x[i : len(x) - 4 + i] for i in range(5)) / 5
        return sum(x[:, i : x.shape[1] - 4 + i] for i in range(5)) / 5

    seen = blur(image) + floats(np.random.default_rng(0).normal(0, 0.005, (316, 316)))
    return Problem(grey(image), lambda x: mse(blur(x), seen) + 3e-4 * total_variation(x))


@tuning
def fourier_mri():
    image = photo("flower.jpg", 48, 6)
    frequency = np.hypot(*np.meshgrid(*[np.fft.fftfreq(48)] * 2))
    mask = floats(np.random.default_rng(0).random(image.shape) < 0.1 + np.exp(-frequency * 8))

    def loss(x):
        error = jnp.fft.fft2(x - image, norm="ortho")
        return (mask * (error.real**2 + error.imag**2)).mean() + 0.002 * total_variation(x)

    return Problem(grey(image), loss)
