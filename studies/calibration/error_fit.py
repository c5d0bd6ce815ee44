"""Fits the centre and the sizes of the error to the residuals of origins that a fit left out. Origins count alike."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from costmodel.arrays import Floats
from costmodel.calibration.error import ENDS, Posterior, Sites, covariances, weigh_cases
from costmodel.calibration.profile import Centre, ErrorSizes
from studies.calibration.residuals import Residual

# Where the fit starts, and what it is drawn to, since few origins tell each size. The first six were found on 770 rows,
# most of which the coefficients had seen. The others are assumed.
USUAL = ErrorSizes(
    cluster=0.08,
    model=0.19,
    batch=0.09,
    layout=0.06,
    layout_batch=0.04,
    row=0.11,
    other_system=0.1,
    other_fabric=0.12,
    other_path=0.15,
    size_doubling=0.06,
    untimed=0.15,
    known_error=0.78,
)
USUAL_WEIGHT = 2.0  # in independent measurements of each part
USUAL_CENTRE = Centre(caution=1.0)
CENTRE_SPREADS = Centre(prefill=0.1, decode=0.2, aggregated=0.1, across_nics=0.2, caution=0.5)
MOST_ROWS = 80  # that the fit uses from one cluster
MOST_DIRECT_NOISE = 0.1  # a residual with a smaller deviation counts as a direct measurement
TARGET_COVERAGE = 0.85  # on the origins that the sizes are fitted on; another origin's coverage is then lower
ROUNDS = 25


class _Cluster(NamedTuple):
    weight: float
    errors: Floats  # [row]
    noise_covariance: Floats  # [row, row]: the covariance that no size explains
    centre_terms: Floats  # [row, field of Centre]
    by_size: Floats  # [size, case, row, row]: the covariance that each size adds when it is 1


def fit_error(residuals: Sequence[Residual], origins: Sequence[str]) -> tuple[Centre, ErrorSizes]:
    """The most likely centre and sizes.

    `origins` names each residual's origin. The residuals are against a profile without a centre.

    Each round weighs the cases of heavy tails, solves for the centre, and scales each variance by how much of it the
    residuals show over how much it predicts.
    """
    clusters = _clusters(residuals, origins)
    usual, usual_centre, spreads = (
        np.array(list(dict(spec).values())) for spec in (USUAL, USUAL_CENTRE, CENTRE_SPREADS)
    )
    variances = usual**2
    centre = usual_centre
    for _ in range(ROUNDS):
        shown = USUAL_WEIGHT * usual**2 / variances**2
        predicted = USUAL_WEIGHT / variances
        matrix, vector = np.diag(spreads**-2), usual_centre * spreads**-2
        for weight, errors, noise_covariance, terms, by_size in clusters:
            covariance = np.tensordot(variances, by_size, 1) + noise_covariance
            precision, pulls, chances = weigh_cases(covariance, errors - terms @ centre)
            chances = weight * chances
            flat = by_size.reshape(len(variances), -1)
            shown = shown + flat @ (chances[:, None, None] * pulls[:, :, None] * pulls[:, None]).ravel()
            predicted = predicted + flat @ (chances[:, None, None] * precision).ravel()
            weighted = terms.T @ np.tensordot(chances, precision, 1)
            matrix, vector = matrix + weighted @ terms, vector + weighted @ errors
        variances = variances * np.sqrt(shown / predicted)
        centre = np.linalg.solve(matrix, vector)
    fitted = Centre(**dict(zip(Centre.model_fields, centre.round(3), strict=True)))
    sizes = ErrorSizes(**dict(zip(ErrorSizes.model_fields, np.sqrt(variances), strict=True)))
    scale = _scale_for_coverage(residuals, origins, fitted, sizes)
    scaled = ErrorSizes(**{name: round(scale * size, 3) for name, size in sizes})
    return fitted.replace(caution=round(fitted.caution / scale, 3)), scaled


def _scale_for_coverage(
    residuals: Sequence[Residual], origins: Sequence[str], centre: Centre, sizes: ErrorSizes
) -> float:
    """The factor on all sizes at which the intervals reach the target coverage.

    Without it, a few origins with large errors would decide the sizes.
    """
    is_direct = np.array([residual.row.doubt < MOST_DIRECT_NOISE for residual in residuals])
    direct = list(itertools.compress(residuals, is_direct))
    errors = [
        residual.row.error - sum(getattr(centre, name) * n for name, n in residual.centre_terms.items())
        for residual in direct
    ]
    _, half_widths = Posterior(sizes, ()).quantiles(Sites.of([residual.row for residual in direct]), ENDS)
    _, origin, counts = np.unique(np.array(origins)[is_direct], return_inverse=True, return_counts=True)
    return float(
        np.quantile(np.abs(errors) / half_widths, TARGET_COVERAGE, weights=1 / counts[origin], method="inverted_cdf")
    )


def _clusters(residuals: Sequence[Residual], origins: Sequence[str]) -> list[_Cluster]:
    """An origin's clusters share its weight, apart for prefill and for decoding."""
    by_origin: dict[tuple[str, bool], dict[tuple[str, str], list[Residual]]] = defaultdict(lambda: defaultdict(list))
    for residual, origin in zip(residuals, origins, strict=True):
        by_origin[origin, residual.row.decodes][residual.row.gpu, residual.row.engine].append(residual)
    return [_cluster(rows, 1 / len(clusters)) for clusters in by_origin.values() for rows in clusters.values()]


def _cluster(residuals: list[Residual], weight: float) -> _Cluster:
    residuals = residuals[:: math.ceil(len(residuals) / MOST_ROWS)]
    sites = Sites.of([residual.row for residual in residuals])
    loadings = sites.loadings()
    return _Cluster(
        weight,
        np.array([residual.row.error for residual in residuals]),
        np.diag([residual.row.doubt**2 for residual in residuals]),
        np.array([[residual.centre_terms.get(name, 0.0) for name in Centre.model_fields] for residual in residuals]),
        np.array([covariances(sites, loadings[name]) for name in ErrorSizes.model_fields]),
    )
