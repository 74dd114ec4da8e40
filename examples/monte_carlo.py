"""Options priced by Monte Carlo: a random path for each work-item, and a reduction of payoffs."""

import math

import numpy as np

import hetmem as hm

SPOT, STRIKE, RATE, VOLATILITY, YEARS = 100.0, 105.0, 0.03, 0.2, 1.0
STEPS = 12


@hm.kernel
def simulate(i, seed, drift, spread, sums, squares):
    rng = hm.rng(seed, i)  # A path depends on its index, and on neither device nor placement.
    growth = total = np.float32(0)
    for _ in range(STEPS):
        growth += drift + spread * rng.standard_normal()
        total += growth
    # A European call pays on the last price, and an Asian one on the prices' geometric mean.
    for option, level in enumerate((growth, total / STEPS)):
        payoff = max(SPOT * math.exp(level) - STRIKE, 0)
        sums[option] += payoff
        squares[option] += payoff * payoff


def closed_form(mean, variance):
    """The expected payoff of a call on SPOT * exp(x), for a normal x."""
    deviation = math.sqrt(variance)
    d = (math.log(SPOT / STRIKE) + mean) / deviation
    above, further = (math.erfc(-x / math.sqrt(2)) / 2 for x in (d, d + deviation))
    return SPOT * math.exp(mean + variance / 2) * further - STRIKE * above


def main(acc, paths=50_000):
    step = YEARS / STEPS
    drift, spread = (RATE - VOLATILITY**2 / 2) * step, VOLATILITY * math.sqrt(step)
    sums, squares = np.zeros(2, "float32"), np.zeros(2, "float32")

    acc.queue.parallel_for(paths, simulate, 2025, drift, spread, sums, squares)

    means = sums / paths
    errors = np.sqrt(abs(squares / paths - means**2) / paths)
    shares = np.arange(1, STEPS + 1) / STEPS  # of each step, in the mean of the logarithms
    expected = [
        closed_form(drift * STEPS, spread**2 * STEPS),
        closed_form(drift * shares.sum(), spread**2 * (shares**2).sum()),
    ]
    np.testing.assert_allclose(means, expected, rtol=0.025)
    assert (abs(means - expected) < 4 * errors).all()
    discount = math.exp(-RATE * YEARS)
    (european, asian), error = discount * means, discount * errors.max()
    print(f"{acc.id}: European call {european:.2f}, Asian call {asian:.2f}, to about {error:.2f}")


if __name__ == "__main__":
    main(hm.accelerator())
