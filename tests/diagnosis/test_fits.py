import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from normprobe import NormProbeError
from normprobe.diagnosis import fit_growth

STEPS = np.arange(0, 2000, 20.0)


def by_law(steps, norms):
    return {fit.law: fit for fit in fit_growth(steps, norms)}


@pytest.mark.parametrize(("law", "exponent"), [("sqrt", 0.5), ("linear", 1), ("power", 0.75)])
def test_the_true_law_comes_first(law, exponent):
    noise = np.random.default_rng(0).normal(0, 0.1, len(STEPS))
    best = fit_growth(STEPS, 30 + 2 * STEPS**exponent + noise)[0]
    assert best.law == law
    assert best.predict([4000]) == pytest.approx(30 + 2 * 4000**exponent, rel=0.01)
    assert "±" in best.describe()


@given(st.floats(0.1, 4), st.floats(-100, 100), st.sampled_from([-0.5, 3]))
def test_an_exact_power_law_is_recovered_at_any_scale(exponent, magnitude, rise):
    norms = 10**magnitude * (1 + rise * (STEPS / 2000) ** exponent)
    assert by_law(STEPS, norms)["power"].exponent == pytest.approx(exponent, rel=1e-3)


def test_estimates_and_intervals_equal_scipys_when_residuals_are_not_correlated():
    steps = STEPS[1:]
    norms = 30 + 2 * steps**0.7 + (-1) ** np.arange(len(steps))
    found, covariance = optimize.curve_fit(lambda t, b, a, p: b + a * t**p, steps, norms, (1, 1, 1))
    margins = stats.t.ppf(0.975, len(steps) - 3) * np.sqrt(np.diag(covariance))
    fit = by_law(steps, norms)["power"]
    assert [fit.offset, fit.scale, fit.exponent] == pytest.approx(found, rel=1e-4)
    assert [fit.scale_margin, fit.exponent_margin] == pytest.approx(margins[1:], rel=1e-3)


def test_intervals_still_cover_the_truth_when_the_noise_drifts():
    random, covered = np.random.default_rng(0), 0
    for _ in range(100):
        drift = np.convolve(random.normal(size=len(STEPS) + 29), 0.7 ** np.arange(30), "valid")
        fit = by_law(STEPS, 30 + 2 * np.sqrt(STEPS) + drift)["sqrt"]
        covered += abs(fit.scale - 2) < fit.scale_margin
    assert covered >= 85


def test_too_little_to_fit():
    assert fit_growth([0, 1, 2, 3, 4], [1, 2, 3, 4, np.nan]) == []
    assert fit_growth(STEPS, np.ones(len(STEPS))) == []
    with pytest.raises(NormProbeError, match="one norm for each step"):
        fit_growth([1, 2], [1])


def test_a_norm_that_levels_off_is_said_to():
    fits = by_law(STEPS, 30 - 5 * np.exp(-STEPS / 30))
    assert [law for law, fit in fits.items() if fit.at_bound] == ["power"]
    assert "levels off" in fits["power"].describe()
    assert "±" not in fits["power"].describe()
