"""The model's error in log time, and what a user's own measurements say about it.

The error is a sum of parts, which measurements share the more, the nearer they are: a Gaussian process. Its tails are
heavy because any one part may be several times its usual size. The posterior weighs each such case by how well it
explains the measurements, so one slow layout is blamed on the cluster only as far as that is likely.

One `Posterior` is for one GPU and engine, and for either prefill or the instances that decode.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from costmodel.arrays import Flags, Floats
from costmodel.calibration.profile import ErrorSizes, OwnRow
from costmodel.candidates import Candidates

PARTS = ("cluster", "model", "batch", "layout", "layout_batch", "unmeasured_layout", "row")
# The part that each further size adds to, once for each time that it applies. See `Trust.terms`.
FURTHER = {
    **dict.fromkeys(("other_system", "untimed"), "model"),
    **dict.fromkeys(("other_fabric", "other_path", "size_doubling", "known_error"), "unmeasured_layout"),
}
TAILS = {3.0: 0.04, 7.0: 0.008}  # the chance that a given part is so many times its usual size
# Correlations fall by a factor of e over so many doublings.
BATCH_DOUBLINGS, CONTEXT_DOUBLINGS, LAYOUT_DOUBLINGS = 3.0, 4.0, 4.0
UNMEASURED_DOUBLINGS = 1.0  # the public rows are likelier with 1 or 2 than with 0, 0.5 or 8
# The correlation between the `model` parts of one model's decode and aggregated instances, whose steps are the same.
# It is 0.73 to 0.77 over the 15 public settings in which one origin measured both. Only its usual size is shared:
# what makes one phase several times slower is more often a setting of that phase.
OTHER_PHASE_CORRELATION = 0.7
MODEL_PART = PARTS.index("model")
UNMEASURED_PART = PARTS.index("unmeasured_layout")
ENDS = 0.1, 0.9  # the quantiles that bound the 80% interval

# [case, part]: the factor on each part's variance. In the first case, all have their usual size.
CASES = np.vstack([np.ones(len(PARTS)), *(1 + (times**2 - 1) * np.eye(len(PARTS)) for times in TAILS)])
_rare = np.repeat(list(TAILS.values()), len(PARTS))
CASE_CHANCES = np.append(1 - _rare.sum(), _rare)


def layout_of(c: Candidates) -> Floats:
    """Each layout's coordinates: [..., axis]. The distance of two is the sum of their differences, in doublings."""
    sizes = [np.log2(size) for size in (c.gpus, c.attention_tp, c.ep, c.pp, c.cp)]
    switches = [2.0 * (c.draft_tokens > 0), 1.0 * (c.microbatches > 1), 4.0 * c.apart]
    return np.stack(np.broadcast_arrays(*sizes, *switches), axis=-1)


def load_of(c: Candidates, decodes: bool) -> Floats:
    """The batch per GPU and the context: [..., 2]."""
    batch, context = (c.batch_per_gpu, c.decode_context) if decodes else (c.tokens_per_gpu, c.prefill_context)
    return np.maximum(np.stack(np.broadcast_arrays(batch, context), axis=-1), 1e-3)


class Sites(NamedTuple):
    """Where errors are measured or asked for. Arrays are [site, ...]."""

    model: NDArray[np.str_]  # as `System.model_key`
    layout: Floats
    load: Floats
    terms: Floats  # [site, size of FURTHER]

    @classmethod
    def of(cls, rows: Sequence[OwnRow]) -> Self:
        """The sites of measured rows. A row without a layout and a load is far from all others."""
        return cls(
            np.array([row.model for row in rows], str),
            np.array([row.layout or [np.nan] * 8 for row in rows]).reshape(len(rows), 8),
            np.array([row.load or [np.nan] * 2 for row in rows]).reshape(len(rows), 2),
            np.array([[row.terms.get(name, 0.0) for name in FURTHER] for row in rows]).reshape(len(rows), len(FURTHER)),
        )

    def take(self, index: NDArray[np.intp] | slice) -> Self:
        return type(self)(self.model[index], self.layout[index], self.load[index], self.terms[index])

    def loadings(self) -> dict[str, Floats]:
        """For each size, how many times its square is in each part's variance: [part, site]."""
        times = {name: np.ones(len(self.model)) for name in PARTS if name in ErrorSizes.model_fields}
        times |= dict(zip(FURTHER, self.terms.T, strict=True))
        return {name: np.outer(np.equal(PARTS, FURTHER.get(name, name)), count) for name, count in times.items()}

    def variances(self, sizes: ErrorSizes) -> Floats:
        """The variance of each part of the error: [part, site]."""
        return np.sum([getattr(sizes, name) ** 2 * times for name, times in self.loadings().items()], axis=0)


def correlations(model: NDArray[np.str_], layout: Floats, load: Floats, rows: Sites) -> list[Floats]:
    """Each part's correlation between sites and measured `rows`: [..., row]. A model key matches its prefixes."""
    is_same = _match(model, rows.model)
    distance = np.abs(layout[..., None, :] - rows.layout).sum(axis=-1)
    doublings = (np.log2(load)[..., None, :] - np.log2(rows.load)) / (BATCH_DOUBLINGS, CONTEXT_DOUBLINGS)
    near = is_same * np.nan_to_num(np.exp(-(doublings**2).sum(axis=-1)))
    alike = is_same * np.nan_to_num(np.exp(-distance / LAYOUT_DOUBLINGS))
    same_kind = is_same * np.nan_to_num(np.exp(-distance / UNMEASURED_DOUBLINGS))
    everywhere = np.ones(len(rows.model))
    return [everywhere, 1.0 * is_same, near, alike, alike * near, same_kind, 0 * everywhere]


def _assumed_products(parts: Sequence[Floats], variances: Floats) -> list[Floats]:
    """For each part, a site's deviation times each row's: [..., row]. `parts` are their correlations.

    Looking up the evidence for every candidate would be slow. So a site's parts are taken to be as large as the row's,
    and its kind of layout to be as unmeasured as that of the nearest row. For a layout that has a row, that is exact.
    """
    products = list(variances)
    if variances.size:
        deviations = np.sqrt(variances[UNMEASURED_PART])
        nearest = parts[UNMEASURED_PART].argmax(axis=-1)
        products[UNMEASURED_PART] = deviations[nearest][..., None] * deviations
    return products


def _across_phases(model: NDArray[np.str_], others: NDArray[np.str_]) -> Floats:
    return OTHER_PHASE_CORRELATION * (_match(_without_phase(model), _without_phase(others)) & ~_match(model, others))


def _by_case(parts: Floats, products: Floats, across_phases: Floats) -> Floats:
    """Covariances, from each part's correlations and the products of its deviations: [case, ...]."""
    return np.tensordot(CASES, parts * products, 1) + across_phases * products[MODEL_PART]


def _match(keys: NDArray[np.str_], others: NDArray[np.str_]) -> Flags:
    return np.char.startswith(keys[..., None], others) | np.char.startswith(others, keys[..., None])


def _without_phase(keys: NDArray[np.str_]) -> NDArray[np.str_]:
    return np.array([key.partition(" ")[2] or key for key in keys.flat], str).reshape(keys.shape)


def covariances(sites: Sites, variances: Floats) -> Floats:
    """Covariances among sites whose parts have these variances in the usual case: [case, site, site]."""
    parts = np.array(np.broadcast_arrays(*correlations(sites.model, sites.layout, sites.load, sites)))
    parts[:, np.eye(len(sites.model), dtype=bool)] = 1
    products = np.sqrt(variances[:, :, None] * variances[:, None])
    return _by_case(parts, products, _across_phases(sites.model, sites.model))


def weigh_cases(covariance: Floats, errors: Floats) -> tuple[Floats, Floats, Floats]:
    """Each case's precision: [case, row, row]; that times the errors: [case, row]; and its chance, given them."""
    precision = np.linalg.inv(covariance)
    pulls = precision @ errors
    fit = np.log(CASE_CHANCES) - (np.linalg.slogdet(covariance)[1] + pulls @ errors) / 2
    odds = np.exp(fit - fit.max())
    return precision, pulls, odds / odds.sum()


class Posterior:
    """The distribution of the errors that are left once `shift` is applied."""

    def __init__(self, sizes: ErrorSizes, rows: Sequence[OwnRow]) -> None:
        self.sizes = sizes
        self.rows = Sites.of(rows)
        self.variances = self.rows.variances(sizes)
        errors = np.array([row.error for row in rows])
        covariance = covariances(self.rows, self.variances) + np.diag([row.doubt**2 + 1e-6 for row in rows])
        self.precision, self.pulls, self.chances = weigh_cases(covariance, errors)
        self._mean_pulls = (self.chances[:, None] * CASES).T @ self.pulls  # [part, row]

    def shift(self, model: str, layout: Floats, load: Floats) -> Floats:
        """The mean error, which predictions take on."""
        near = np.flatnonzero(np.char.startswith(model, self.rows.model))
        across = _across_phases(np.array(model), self.rows.model) @ (
            self.variances[MODEL_PART] * (self.chances @ self.pulls)
        )
        cluster = self.variances[0] @ self._mean_pulls[0]  # every row shares it, whatever its model
        parts = correlations(np.array(model), layout, load, self.rows.take(near))
        products = _assumed_products(parts, self.variances[:, near])
        others = ((parts[p] * products[p]) @ self._mean_pulls[p, near] for p in range(1, len(PARTS)))
        return cluster + across + sum(others)

    def quantiles(self, sites: Sites, shares: Sequence[float]) -> Floats:
        """Quantiles of the error at each site: [share, site]."""
        pieces = (sites.take(slice(start, start + 1000)) for start in range(0, len(sites.model), 1000))
        return np.concatenate([self._quantiles(piece, np.array(shares)[:, None]) for piece in pieces], axis=1)

    def draws(self, sites: Sites, normals: Floats, rng: np.random.Generator) -> Floats:
        """Joint draws of the errors, from independent standard `normals`: [draw, site]. Each case gets its share."""
        means, within = self._in_each_case(sites, self.sizes)
        values, vectors = np.linalg.eigh(within)
        roots = vectors * np.sqrt(values.clip(0))[:, None] @ vectors.swapaxes(1, 2)
        cases = rng.permutation(
            np.searchsorted(np.cumsum(self.chances), (np.arange(len(normals)) + 0.5) / len(normals))
        )
        return self._residual(sites, means[cases] + np.einsum("dij,dj->di", roots[cases], normals), means)

    def covariance(self, sites: Sites) -> Floats:
        """The errors' covariance over all cases: [site, site]. It leaves out the noise of a single measurement."""
        means, within = self._in_each_case(sites, self.sizes.replace(row=0.0))
        between = means - self.chances @ means
        return np.tensordot(self.chances, within + between[:, :, None] * between[:, None], 1)

    def _in_each_case(self, sites: Sites, sizes: ErrorSizes) -> tuple[Floats, Floats]:
        """The mean: [case, site]; and the covariance around it: [case, site, site]."""
        means, weights, gains = self._against_rows(sites)
        explained = weights @ gains.swapaxes(1, 2)
        return means, covariances(sites, sites.variances(sizes)) - (explained + explained.swapaxes(1, 2)) / 2

    def _against_rows(self, sites: Sites) -> tuple[Floats, Floats, Floats]:
        """In each case, the mean: [case, site]; each row's weight in it, and the variance that a unit of that weight
        takes away: both [case, site, row].

        The mean is that of `shift`, which assumes the sizes of a site's parts. The variance is that of this mean's
        real error, so it is never too small.
        """
        if not len(self.rows.model):
            no_weights = np.zeros((len(CASES), len(sites.model), 0))
            return no_weights.sum(axis=-1), no_weights, no_weights
        parts = np.array(np.broadcast_arrays(*correlations(sites.model, sites.layout, sites.load, self.rows)))
        across = _across_phases(sites.model, self.rows.model)
        products = np.array(np.broadcast_arrays(*_assumed_products(list(parts), self.variances)))
        assumed = _by_case(parts, products, across)
        real = _by_case(parts, np.sqrt(sites.variances(self.sizes)[..., None] * self.variances[:, None]), across)
        return np.einsum("csr,cr->cs", assumed, self.pulls), assumed @ self.precision, 2 * real - assumed

    def _residual(self, sites: Sites, errors: Floats, means: Floats) -> Floats:
        """What is left of `errors` once predictions have taken on the mean.

        A slow surprise says that a part may be large, but not that anything is faster. So it leaves the fast end.
        """
        shift = self.chances @ means
        if not len(self.rows.model):
            return errors
        fastest = posterior(self.sizes, ()).quantiles(sites, ENDS[:1]) + np.minimum(2 * shift, 0)
        return np.maximum(errors, fastest) - shift

    def _quantiles(self, sites: Sites, shares: Floats) -> Floats:
        means, weights, gains = self._against_rows(sites)
        variances = CASES @ sites.variances(self.sizes) - (weights * gains).sum(axis=-1)
        deviations = np.sqrt(variances.clip(1e-12))
        found = np.zeros((len(shares), len(sites.model)))
        step = 4.0
        for _ in range(17):
            z = (found[:, None] - means) / deviations
            normal_cdf = (1 + np.tanh(0.7979 * z * (1 + 0.04472 * z * z))) / 2  # within 0.0002
            found += np.where(self.chances @ normal_cdf < shares, step, -step)
            step /= 2
        return self._residual(sites, found, means)


@lru_cache(maxsize=64)
def posterior(sizes: ErrorSizes, rows: tuple[OwnRow, ...]) -> Posterior:
    return Posterior(sizes, rows)
