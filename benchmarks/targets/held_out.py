"""Kernels that played no part in tuning the default queue, or `multicore`.

`bisection` is an exception. It is kept for the fault that it shows up: a device that is judged by
one slow launch of a few items.
"""

import math

import numpy as np

import hetmem as hm

from .problems import Problem, uniform

TAPS, EDGES = 48, 1000


@hm.kernel
def haversine(i, latitude, longitude, out):
    north, east = math.sin(0.5 * (latitude[i] - 0.9)), math.sin(0.5 * longitude[i])
    chord = north * north + math.cos(0.9) * math.cos(latitude[i]) * east * east
    out[i] = 12742.0 * math.asin(math.sqrt(chord))


@hm.kernel
def fir_filter(i, x, taps, out):
    total = 0.0
    for k in range(taps.shape[0]):
        total += taps[k] * x[i + k]
    out[i] = total


@hm.kernel
def bisection(i, edges, x, out):
    low, high = 0, edges.shape[0]
    while low < high:
        middle = (low + high) // 2
        if edges[middle] < x[i]:
            low = middle + 1
        else:
            high = middle
    out[i] = low


@hm.kernel
def kepler(i, mean, eccentricity, out):
    angle, step = mean[i], 1.0
    while abs(step) > 1e-12:
        error = angle - eccentricity[i] * math.sin(angle) - mean[i]
        step = error / (1.0 - eccentricity[i] * math.cos(angle))
        angle -= step
    out[i] = angle


def _places(nbytes):
    n = nbytes // 24
    return (n,), [uniform(-1.5, 1.5, n), uniform(-3, 3, n)], np.empty(n)


def _haversine(latitude, longitude, out):
    chord = np.sin(0.5 * (latitude - 0.9)) ** 2
    chord += math.cos(0.9) * np.cos(latitude) * np.sin(0.5 * longitude) ** 2
    np.multiply(12742.0, np.arcsin(np.sqrt(chord)), out=out)


def _signal(nbytes):
    n = nbytes // 16
    return (n,), [uniform(0, 1, n + TAPS - 1), uniform(0, 1, TAPS)], np.empty(n)


def _samples(nbytes):
    n = nbytes // 12
    return (n,), [np.sort(uniform(0, 1, min(n, EDGES))), uniform(0, 1, n)], np.empty(n, np.int32)


def _orbits(nbytes):
    n = nbytes // 24
    return (n,), [uniform(0.1, 3, n), uniform(0, 0.7, n)], np.empty(n)


def _kepler(mean, eccentricity, out):
    out[:], step = mean, 1.0
    while np.abs(step).max() > 1e-12:
        step = (out - eccentricity * np.sin(out) - mean) / (1.0 - eccentricity * np.cos(out))
        out -= step


HELD_OUT = [
    Problem(
        haversine,
        _places,
        _haversine,
        """double north = sin(0.5 * (latitude[i] - 0.9)), east = sin(0.5 * longitude[i]);
        double chord = north * north + cos(0.9) * cos(latitude[i]) * east * east;
        out[i] = 12742.0 * asin(sqrt(chord));""",
    ),
    Problem(
        fir_filter,
        _signal,
        lambda x, taps, out: np.copyto(out, np.correlate(x, taps)),
        """double total = 0;
        for (int k = 0; k < taps.size(); k++) total += taps[k] * x[i + k];
        out[i] = total;""",
    ),
    Problem(
        kepler,
        _orbits,
        _kepler,
        """double angle = mean[i], step = 1;
        while (fabs(step) > 1e-12) {
            double error = angle - eccentricity[i] * sin(angle) - mean[i];
            step = error / (1 - eccentricity[i] * cos(angle));
            angle -= step;
        }
        out[i] = angle;""",
    ),
    Problem(
        bisection,
        _samples,
        lambda edges, x, out: np.copyto(out, np.searchsorted(edges, x)),
        """int low = 0, high = edges.size();
        while (low < high) {
            int middle = (low + high) / 2;
            if (edges[middle] < x[i]) low = middle + 1; else high = middle;
        }
        out[i] = low;""",
    ),
]
