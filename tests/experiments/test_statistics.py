import numpy as np
import pytest
import scipy

from purejaxrl.experiments import statistics

# The environments have very different means, so an unstratified bootstrap would be far wider.
SCORES, BASELINE_SCORES = np.random.default_rng(1).integers(0, 9, (2, 3, 12)) + np.c_[[0, 5, 20]]


def compute_reference_iqm(*rows):
    pooled = sorted(np.concatenate(rows))
    return np.mean(pooled[len(pooled) // 4 : -(len(pooled) // 4)])


def test_interquartile_mean_matches_reference():
    assert statistics.compute_interquartile_mean(np.array([[100, 1, 2, 3], [4, 5, 6, -100]])) == 3.5
    assert statistics.compute_interquartile_mean(SCORES) == pytest.approx(
        compute_reference_iqm(*SCORES)
    )


def test_improvement_probability_matches_pairwise_count():
    differences = SCORES[:, :, None] - BASELINE_SCORES[:, None, :7]
    expected = np.mean((differences > 0) + 0.5 * (differences == 0))
    actual = statistics.compute_improvement_probability(SCORES, BASELINE_SCORES[:, :7])
    assert actual == pytest.approx(expected)


def test_performance_profile_counts_scores_above_threshold():
    fractions = statistics.compute_performance_profile(
        np.array([[0, 1], [2, 3]]), np.array([-1, 1, 2.5, 3])
    )
    assert fractions.tolist() == [1, 0.5, 0.25, 0]


def test_bootstrap_interval_matches_scipy():
    actual = statistics.compute_bootstrap_interval(statistics.compute_interquartile_mean, SCORES)
    # scipy resamples each of several samples separately, which is stratification.
    confidence = 1 - 2 * scipy.stats.norm.cdf(-2.201 * np.sqrt(12 / 11))  # Student's quantile
    expected = scipy.stats.bootstrap(
        tuple(SCORES),
        compute_reference_iqm,
        confidence_level=confidence,
        method="percentile",
        rng=0,
    )
    assert (actual.low, actual.high) == pytest.approx(expected.confidence_interval, abs=0.15)


@pytest.mark.parametrize("successes", [0, 3, 8])
def test_proportion_interval_matches_scipy(successes):
    expected = scipy.stats.binomtest(successes, 8).proportion_ci()
    actual = statistics.compute_proportion_interval(np.array(successes / 8), 8)
    assert (actual.low, actual.high) == pytest.approx(expected)


def test_improvement_interval_narrows_with_ties():
    scores, baseline_scores = np.ones((2, 10)), np.zeros((2, 10))
    expected = scipy.stats.binomtest(20, 20).proportion_ci()
    assert statistics.compute_improvement_interval(scores, baseline_scores)[1:] == pytest.approx(
        expected
    )
    baseline_scores[0] = 1  # one environment is all ties
    estimate = statistics.compute_improvement_interval(scores, baseline_scores)
    assert estimate.value == 0.75
    assert estimate.low > 0.55 > statistics.compute_proportion_interval(estimate.value, 20).low


DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "skewed": lambda rng, shape: rng.lognormal(size=shape),
    "capped": lambda rng, shape: np.minimum(1, rng.normal(1.1, 0.4, shape)),
    "bimodal": lambda rng, shape: (rng.random(shape) < 0.6) + rng.normal(0, 0.05, shape),
}


@pytest.mark.parametrize("env_count", [1, 3])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_study_intervals_cover_the_true_value_at_8_seeds(distribution, env_count, monkeypatch):
    monkeypatch.setattr(statistics, "BOOTSTRAP_SAMPLE_COUNT", 1000)
    rng, sample = np.random.default_rng(0), DISTRIBUTIONS[distribution]
    population, baseline_population = sample(rng, (2, env_count, 20_000))
    studies, baseline_studies = sample(rng, (2, 500, env_count, 8))

    def assert_coverage(estimate, expected):
        assert np.mean((estimate.low <= expected) & (expected <= estimate.high), 0).min() >= 0.93

    mean = statistics.compute_interquartile_mean
    estimates = [statistics.compute_bootstrap_interval(mean, scores) for scores in studies]
    assert_coverage(statistics.Estimate(*np.transpose(estimates)), mean(population))
    for shift in (0, 1, 3):
        expected = statistics.compute_improvement_probability(
            population + shift, baseline_population
        )
        assert_coverage(
            statistics.compute_improvement_interval(studies + shift, baseline_studies), expected
        )
    thresholds = np.quantile(population, [0.02, 0.1, 0.5, 0.9])
    fractions = statistics.compute_performance_profile(studies, thresholds)
    expected = statistics.compute_performance_profile(population, thresholds)
    assert_coverage(statistics.compute_proportion_interval(fractions, 8 * env_count), expected)


def test_mean_curve_forward_fills_except_pending_points():
    values = np.array([[2, np.nan, np.nan, np.nan], [4, 6, np.nan, 8], [0, 1, np.nan, np.nan]])
    is_pending = np.array([[0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 1, 1]], bool)
    curve = statistics.compute_mean_curve(values, is_pending, window_size=1)
    np.testing.assert_array_equal(curve.value, [2, 3, np.nan, 5])
    assert curve.high[3] == pytest.approx(5 + 12.706 * 3, abs=0.01)


def test_intervals_are_nan_for_single_seed():
    estimate = statistics.compute_bootstrap_interval(
        statistics.compute_interquartile_mean, SCORES[:, :1]
    )
    assert np.isnan(
        [estimate.low, estimate.high, statistics.compute_mean_interval(np.ones(1)).low]
    ).all()
