"""Black-Scholes prices for a pandas frame of options. Columns go in, and columns come out."""

import math

import numpy as np
import pandas as pd

import hetmem as hm


@hm.function
def normal_cdf(x):
    return 0.5 * math.erfc(-x / math.sqrt(2))


@hm.vectorize
def black_scholes(spot, strike, years, volatility, rate):
    spread = volatility * math.sqrt(years)
    discounted = strike * math.exp(-rate * years)
    d = math.log(spot / discounted) / spread + spread / 2
    call = spot * normal_cdf(d) - discounted * normal_cdf(d - spread)
    return call, call - spot + discounted


def by_integration(options, rate):
    """The expected payoffs, discounted: a check that shares no formula with the above."""
    z = np.linspace(-8, 8, 4001)[:, None]
    spot, strike, years, volatility = options.to_numpy("float64").T[:4]
    final = spot * np.exp((rate - volatility**2 / 2) * years + volatility * np.sqrt(years) * z)
    weights = np.exp(-(z**2) / 2) / np.exp(-(z**2) / 2).sum() * np.exp(-rate * years)
    return [(np.maximum(sign * (final - strike), 0) * weights).sum(axis=0) for sign in (1, -1)]


def main(acc, count=20_000, rate=0.03):
    values = np.random.default_rng(0).uniform([50, 50, 0.1, 0.1], [150, 150, 2, 0.5], (count, 4))
    options = pd.DataFrame(values, columns=["spot", "strike", "years", "volatility"], dtype="f4")
    options = options[options.years > 0.25].copy()  # The results keep this index, gaps and all.

    options["call"], options["put"] = black_scholes(
        options.spot, options.strike, options.years, options.volatility, rate, queue=acc.queue
    )

    sample = options.sample(100, random_state=0)
    np.testing.assert_allclose([sample.call, sample.put], by_integration(sample, rate), atol=1e-3)
    print(f"{acc.id}: {len(options)} options, whose calls are worth {options.call.sum():,.0f}")


if __name__ == "__main__":
    main(hm.accelerator())
