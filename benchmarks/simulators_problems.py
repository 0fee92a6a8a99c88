"""Inverse problems around simulators with no gradient, each with a count of its calls."""

import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import scipy.stats as st
from scipy.integrate import odeint, solve_ivp
from scipy.linalg import expm, solve_banded
from scipy.special import gammaln

type Prior = tuple[str, float, float]
"""The name of a PyMC distribution, and its two parameters."""

_SCIPY_FORMS = {
    "Normal": st.norm,
    "LogNormal": lambda mu, sigma: st.lognorm(sigma, scale=np.exp(mu)),
    "Uniform": lambda lower, upper: st.uniform(lower, upper - lower),
}


@dataclass
class Problem:
    """Data simulated at `truth`: normal with an unknown sd near `noise`, or else Poisson."""

    simulator: Callable[[np.ndarray], np.ndarray]
    simulator_priors: list[Prior]
    truth: list[float]
    noise: float
    call_count: int = field(default=0, init=False)

    @cached_property
    def data(self) -> np.ndarray:
        mean, rng = self.simulator(np.array(self.truth, float)), np.random.default_rng(0)
        return rng.normal(mean, self.noise) if self.noise else rng.poisson(mean)

    @property
    def priors(self) -> list[Prior]:
        """The simulator's priors, then that of the noise."""
        return self.simulator_priors + (
            [("LogNormal", np.log(self.noise), 1)] if self.noise else []
        )

    @cached_property
    def distributions(self) -> list[Any]:
        return [_SCIPY_FORMS[name](*parameters) for name, *parameters in self.priors]

    def simulate(self, theta: np.ndarray) -> np.ndarray:
        self.call_count += 1
        with np.errstate(all="ignore"):
            return self.simulator(theta)

    @np.errstate(all="ignore")
    def compute_log_likelihood(self, theta: np.ndarray) -> float:
        mean, data = self.simulate(theta[: len(self.truth)]), self.data
        if self.noise:
            terms = -np.square((data - mean) / theta[-1]) / 2 - np.log(
                theta[-1] * (2 * np.pi) ** 0.5
            )
        else:
            terms = data * np.log(mean) - mean - gammaln(data + 1)
        return float(np.fmax(terms.sum(), -np.inf))

    def build_model(self, is_scalar: bool = False) -> pm.Model:
        """Return the model, which sees only the log likelihood if `is_scalar`."""
        with pm.Model() as model:
            theta = [
                getattr(pm, name)(f"p{i}", *rest) for i, (name, *rest) in enumerate(self.priors)
            ]
            if is_scalar:
                wrap = pytensor.wrap_py([pt.dvector], [pt.dscalar])
                op = wrap(lambda x: np.array(self.compute_log_likelihood(x)))
                pm.Potential("y", op(pt.stack(theta)))
                return model
            op = pytensor.wrap_py([pt.dvector], [pt.dvector])(lambda x: self.simulate(x))
            mean = op(pt.stack(theta[: len(self.truth)]))
            if self.noise:
                pm.Normal("y", mean, theta[-1], observed=self.data)
            else:
                pm.Poisson("y", mean, observed=self.data)
        return model


def create_log_normals(medians: list[float], sigma: float) -> list[Prior]:
    return [("LogNormal", np.log(median), sigma) for median in medians]


def solve_predator_prey(theta: np.ndarray) -> np.ndarray:
    a, b, c, d, *start = theta

    def get_rates(y: np.ndarray, _: float) -> list[float]:
        return [a - b * np.exp(y[1]), d * np.exp(y[0]) - c]

    return odeint(get_rates, np.log(start), np.arange(21.0), full_output=True)[0].ravel()


def sum_decays(theta: np.ndarray) -> np.ndarray:
    return theta[:3] @ np.exp(-np.outer(theta[3:], np.geomspace(0.02, 20, 80)))


def compute_periodic_signal(theta: np.ndarray) -> np.ndarray:
    times = np.sort(np.random.default_rng(1).uniform(0, 30, 80))
    amplitude, frequency, phase, harmonic, damping, offset = theta
    angle = frequency * times + phase
    return offset + amplitude * np.exp(-damping * times) * (
        np.sin(angle) + harmonic * np.sin(2 * angle)
    )


def sum_peaks(theta: np.ndarray, count: int = 150) -> np.ndarray:
    grid = np.linspace(0, 10, count)
    heights, centres, widths = theta[:9].reshape(3, 3, 1)
    peaks = heights * np.exp(-np.square((grid - centres) / widths) / 2)
    return peaks.sum(axis=0) + theta[9] + theta[10] * grid


def solve_diffusion(theta: np.ndarray) -> np.ndarray:
    """Solve -(k u')' = f for three sources, where log k is a cosine series."""
    faces, orders = (np.arange(101) + 0.5) / 101, np.arange(len(theta))
    conductivity = np.exp(theta / (1 + orders) @ np.cos(np.pi * np.outer(orders, faces)))
    bands = np.array([-conductivity[:-1], conductivity[:-1] + conductivity[1:], -conductivity[1:]])
    sources = np.exp(-np.square((faces[:-1, None] - [0.2, 0.5, 0.8]) / 0.1)) / 200
    return solve_banded((1, 1), bands, sources, check_finite=False)[2::5].ravel()


def mix_spectra(theta: np.ndarray) -> np.ndarray:
    """Apply the Beer-Lambert law to five overlapping absorption bands."""
    bands = np.exp(-np.square(np.linspace(0, 1, 60) - np.linspace(0.1, 0.9, 5)[:, None]) / 0.05)
    return np.exp(-2 * theta @ bands)


def compute_concentration(theta: np.ndarray) -> np.ndarray:
    """Return an oral dose's concentration, in which absorption and elimination can be swapped."""
    absorption, elimination, volume, delay = theta
    times = np.maximum(np.linspace(1, 16, 30) - delay, 0)
    shape = np.exp(-elimination * times) - np.exp(-absorption * times)
    return 10 * absorption / volume / (absorption - elimination) * shape


def compute_image(theta: np.ndarray) -> np.ndarray:
    """Return 100 by 100 pixels of a Moffat profile."""
    flux, x, y, width, height, power, sky = theta
    grid = np.linspace(-5, 5, 100)
    squared_radii = np.square((grid - x) / width)[:, None] + np.square((grid - y) / height)
    return (sky + flux * (1 + squared_radii) ** -power).ravel()


def solve_epidemic(theta: np.ndarray) -> np.ndarray:
    contact, incubation, recovery, seed, reporting, background = theta

    def get_rates(y: np.ndarray, _: float) -> list[float]:
        infections, onsets = contact * y[0] * y[2], incubation * y[1]
        return [-infections, infections - onsets, onsets - recovery * y[2]]

    states = odeint(get_rates, [1, seed, 0], np.arange(0, 90.0, 2), atol=1e-11)
    return background + 1e5 * reporting * incubation * np.abs(states[:, 1])


def run_pendulum_program(theta: np.ndarray) -> np.ndarray:
    """Integrate a forced pendulum in awk, which prints six significant digits."""
    program = """BEGIN { for (i = 1; i <= 400; i++) {
        v += 0.025 * (f - g * sin(x) - c * v); x += 0.025 * v; if (i % 10 == 0) print x } }"""
    variables = [f"-v{name}={value!r}" for name, value in zip("gcfxv", theta.tolist(), strict=True)]
    output = subprocess.check_output([shutil.which("awk") or "awk", *variables, program])
    return np.array(output.split(), float)


def solve_neuron(theta: np.ndarray) -> np.ndarray:
    """Solve the FitzHugh-Nagumo equations, at the solver's loose default tolerance."""
    a, b, c, *start = theta

    def get_rates(_: float, y: np.ndarray) -> list[float]:
        return [c * (y[0] - y[0] ** 3 / 3 + y[1]), -(y[0] - a + b * y[1]) / c]

    times = np.linspace(0, 10, 40)
    return solve_ivp(get_rates, (0, 10), start, "LSODA", times).y.ravel()


def solve_compartments(theta: np.ndarray) -> np.ndarray:
    """Return the log concentration in the central one of three compartments."""
    k10, k12, k21, k13, k31, volume = theta
    rates = np.array([[-k10 - k12 - k13, k21, k31], [k12, -k21, 0], [k13, 0, -k31]])
    return np.log(expm(rates * np.geomspace(0.1, 48, 20)[:, None, None])[:, 0, 0] / volume)


def compute_orbit(theta: np.ndarray) -> np.ndarray:
    """Return a star's radial velocities, by solving Kepler's equation."""
    period, amplitude, eccentricity, periastron, phase, offset = theta
    times = np.sort(np.random.default_rng(2).uniform(-100, 100, 50))
    anomaly = mean_anomaly = 2 * np.pi * times / period + phase
    for _ in range(8):
        residual = anomaly - eccentricity * np.sin(anomaly) - mean_anomaly
        anomaly = anomaly - residual / (1 - eccentricity * np.cos(anomaly))
    ratio = np.sqrt((1 + eccentricity) / (1 - eccentricity))
    angle = 2 * np.arctan(ratio * np.tan(anomaly / 2)) + periastron
    return offset + amplitude * (np.cos(angle) + eccentricity * np.cos(periastron))


def compute_sounding(theta: np.ndarray) -> np.ndarray:
    """Return the magnetotelluric response of five layers: log resistivities, then phases."""
    resistivities, thicknesses = theta[:5], theta[5:]
    induction = 8e-7j * np.pi**2 * np.geomspace(1e-2, 1e3, 25)
    impedance = np.sqrt(induction * resistivities[-1])
    for resistivity, thickness in zip(resistivities[-2::-1], thicknesses[::-1], strict=True):
        intrinsic = np.sqrt(induction * resistivity)
        slope = np.tanh(intrinsic / resistivity * thickness)
        impedance = intrinsic * (impedance + intrinsic * slope) / (intrinsic + impedance * slope)
    return np.append(np.log(np.abs(impedance**2 / induction)), 2 * np.angle(impedance))


def create_diffusion(size: int) -> Problem:
    truth = np.random.default_rng(3).normal(size=size - 1).tolist()
    return Problem(solve_diffusion, [("Normal", 0, 1)] * (size - 1), truth, 0.01)


PROBLEMS = {
    "predator-prey": Problem(
        solve_predator_prey,
        create_log_normals([0.7, 0.04, 0.7, 0.04, 20, 8], 0.5),
        [0.55, 0.028, 0.8, 0.024, 33, 6],
        0.2,
    ),
    "decays": Problem(
        sum_decays,
        create_log_normals([1, 1, 1, 5, 0.7, 0.1], 0.6),
        [1.2, 0.8, 0.6, 4, 0.9, 0.12],
        0.02,
    ),
    "periodic": Problem(
        compute_periodic_signal,
        [
            ("LogNormal", 0, 1),
            ("Uniform", 0.5, 4),
            ("Uniform", -np.pi, np.pi),
            ("Normal", 0, 0.5),
            ("LogNormal", -4, 1),
            ("Normal", 0, 1),
        ],
        [1.3, 2.2, 0.7, 0.4, 0.03, 0.2],
        0.3,
    ),
    "peaks": Problem(
        sum_peaks,
        [
            *create_log_normals([1, 1, 1], 0.7),
            *[("Normal", centre, 0.5) for centre in (3.5, 5, 6.5)],
            *create_log_normals([0.6] * 3, 0.4),
            *[("Normal", 0, 0.3)] * 2,
        ],
        [1.0, 1.5, 0.8, 3.7, 5.1, 6.4, 0.5, 0.55, 0.7, 0.2, -0.02],
        0.04,
    ),
    "diffusion-20": create_diffusion(20),
    "diffusion-40": create_diffusion(40),
    "bounds": Problem(mix_spectra, [("Uniform", 0, 1)] * 5, [0.4, 0, 0.99, 0.01, 0.3], 0.02),
    "two-modes": Problem(
        compute_concentration,
        [*create_log_normals([0.6, 0.5, 2], 1), ("Uniform", 0, 1)],
        [1.1, 0.25, 3, 0.4],
        0.05,
    ),
    "image": Problem(
        compute_image,
        [
            ("LogNormal", 1, 1),
            *[("Normal", 0, 1)] * 2,
            *create_log_normals([1, 1, 2], 0.5),
            ("Normal", 0, 1),
        ],
        [4, 0.3, -0.6, 1.2, 0.8, 2.5, 0.5],
        0.3,
    ),
    "counts": Problem(
        solve_epidemic,
        create_log_normals([0.6, 0.3, 0.2, 1e-4, 0.05, 2], 0.5),
        [0.7, 0.25, 0.22, 2e-4, 0.04, 3],
        0,
    ),
    "program": Problem(
        run_pendulum_program,
        [*create_log_normals([3, 0.3], 0.5), *[("Normal", 0, 0.5)] * 3],
        [4, 0.2, 0.3, 1, -0.4],
        0.05,
    ),
    "neuron": Problem(
        solve_neuron,
        [*create_log_normals([0.3, 0.3, 2], 0.7), *[("Normal", 0, 1)] * 2],
        [0.2, 0.2, 3, -1, 1],
        0.3,
    ),
    "compartments": Problem(
        solve_compartments,
        create_log_normals([0.3, 0.8, 0.6, 0.1, 0.05, 5], 0.7),
        [0.25, 1.1, 0.5, 0.15, 0.04, 4],
        0.08,
    ),
    "orbit": Problem(
        compute_orbit,
        [
            *create_log_normals([25, 10], 0.6),
            ("Uniform", 0, 0.8),
            *[("Uniform", -np.pi, np.pi)] * 2,
            ("Normal", 0, 5),
        ],
        [17.3, 12, 0.35, 0.8, -1, 2],
        2.5,
    ),
    "sounding": Problem(
        compute_sounding,
        create_log_normals([100] * 5, 1.5) + create_log_normals([200, 500, 1500, 4000], 0.5),
        [150, 20, 400, 30, 200, 250, 400, 2000, 3000],
        0.04,
    ),
}
