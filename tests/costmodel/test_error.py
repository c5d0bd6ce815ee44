"""Laws of the error's posterior, and of its fit. All rows are synthetic."""

import numpy as np
import pytest

from costmodel import catalog
from costmodel.calibration.error import CASE_CHANCES, ENDS, Posterior, Sites, covariances
from costmodel.calibration.profile import ErrorSizes, OwnRow
from studies.calibration.error_fit import fit_error
from studies.calibration.residuals import Residual

SIZES = ErrorSizes(cluster=0.08, model=0.15, batch=0.1, layout=0.05, layout_batch=0.05, row=0.05)


def row(error=0.0, model="decode v3 fp8", doublings=3, batch=32):
    layout = (doublings, 0, doublings, 0, 0, 0, 0, 0)
    return OwnRow(gpu="g", engine="e", decodes=True, model=model, layout=layout, load=(batch, 4000), error=error)


FURTHER_AND_FURTHER = [row(), row(batch=256), row(batch=256, doublings=6), row(model="decode qwen bf16")]


def shifts(posterior):
    return [posterior.shift(at.model, np.array(at.layout), np.array(at.load)) for at in FURTHER_AND_FURTHER]


def widths(posterior):
    return np.diff(posterior.quantiles(Sites.of(FURTHER_AND_FURTHER), ENDS), axis=0)[0]


def test_a_row_moves_and_narrows_what_is_near_it_the_most():
    prior, posterior = Posterior(SIZES, ()), Posterior(SIZES, [row(0.2)])
    assert 0.2 > shifts(posterior)[0] > 0.18
    assert np.all(np.diff(shifts(posterior)) < 0) and 0 < shifts(posterior)[-1] < 0.05
    assert np.all(np.diff(widths(posterior)) > 0)
    assert widths(posterior)[0] < 0.4 * widths(prior)[0] < 0.45 * widths(posterior)[-1]


def test_a_slow_surprise_widens_only_the_slow_side_far_from_it():
    prior, posterior = Posterior(SIZES, ()), Posterior(SIZES, [row(1.1)])
    before, after = (
        belief.quantiles(Sites.of(FURTHER_AND_FURTHER), ENDS)[:, -1] + shifts(belief)[-1]
        for belief in (prior, posterior)
    )
    assert after[0] >= before[0] - 1e-9
    assert after[1] > 1.5 * before[1]


def test_one_wild_row_among_several_moves_little():
    rows = [row(0.1, batch=batch) for batch in (16, 24, 32, 48, 64, 96)]
    assert shifts(Posterior(SIZES, [*rows, row(1.5, batch=40)]))[0] < 0.35


def test_the_draws_have_the_quantiles_and_near_sites_are_off_together():
    posterior = Posterior(SIZES, [row(0.5, doublings=5)])
    sites = Sites.of(FURTHER_AND_FURTHER)
    rng = np.random.default_rng(0)
    draws = posterior.draws(sites, rng.standard_normal((40_000, 4)), rng)
    assert np.quantile(draws, ENDS, axis=0) == pytest.approx(posterior.quantiles(sites, ENDS), abs=0.015)
    prior = Posterior(SIZES, ()).draws(sites, rng.standard_normal((40_000, 4)), rng)
    assert np.all(np.diff([np.median(np.abs(prior[:, 0] - other)) for other in prior.T]) > 0)


def test_the_fit_finds_the_centre_and_sizes_that_made_the_errors():
    rng = np.random.default_rng(0)
    truth = SIZES.replace(model=0.3, row=0.03)
    rows = [row(model=m, doublings=d, batch=b) for m in "ab" for d in (2, 5) for b in (4, 8, 64)]
    cases = covariances(Sites.of(rows), Sites.of(rows).variances(truth))
    residuals = []
    origins = []
    for origin in range(60):
        errors = 0.15 + rng.multivariate_normal(np.zeros(len(rows)), cases[rng.choice(len(cases), p=CASE_CHANCES)])
        residuals += [Residual(site.replace(error=e), 0, {"decode": 1}) for site, e in zip(rows, errors, strict=True)]
        origins += [str(origin)] * len(rows)
    centre, sizes = fit_error(residuals, origins)
    assert centre.decode == pytest.approx(0.15, abs=0.07)
    assert (sizes.model, sizes.batch, sizes.row) == pytest.approx((0.3, 0.1, 0.03), rel=0.25, abs=0.015)


def test_a_row_of_an_exotic_layout_leaves_no_neighbour_surer_than_itself():
    shared = {"gpu": "h200", "engine": "sglang", "decodes": True, "load": (32, 4096), "error": 0.0}
    exotic = {"other_fabric": 1, "other_path": 3, "other_system": 4}
    row = OwnRow(**shared, model="decode m", layout=(4, 0, 4, 0, 0, 0, 0, 0), terms=exotic)
    neighbours = [
        row.replace(terms={}, layout=(3.9, 0, 3.9, 0, 0, 0, 0, 0)),
        row.replace(terms={}, model="aggregated m"),
    ]
    sizes = catalog.profile().error_sizes
    covariance = Posterior(sizes, [row]).covariance(Sites.of([row, *neighbours]))
    assert np.linalg.eigvalsh(covariance).min() > 0 and np.diagonal(covariance).argmin() == 0


def test_rows_of_exotic_neighbours_do_not_blur_a_measured_layout():
    sizes = catalog.profile().error_sizes
    measured = row(error=0.15)
    exotic = [row(error=-0.2, doublings=doublings).replace(terms={"other_path": 3}) for doublings in (2.5, 3.5)]
    alone, among_them = Posterior(sizes, [measured]), Posterior(sizes, [measured, *exotic])
    assert widths(among_them)[0] <= 1.05 * widths(alone)[0]
    assert shifts(among_them)[0] == pytest.approx(shifts(alone)[0], abs=sizes.row / 2)
