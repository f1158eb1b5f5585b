"""A 95% upper bound on the gap of a point learnt from streams.

The true problem differs from the tallies by noise in each term's value and gradient, whose covariance they
hold. Each draw of that noise gives a problem that might be the true one, and the point's gap in it. A new
draw exceeds the largest of 19 one time in 20. Without constraints a gap is ½ ξᵀH⁻¹ξ, the sandwich formula;
solving for it lets constraints and penalties count, however weakly they bind.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from cvx_sa.algorithms.streaming.surrogate import SOLVED, solve_tallies
from cvx_sa.algorithms.streaming.tally import Tally
from cvx_sa.algorithms.streaming.track import Track
from cvx_sa.arrays import Array
from cvx_sa.model import Model
from cvx_sa.options import Options
from cvx_sa.report import Result
from cvx_sa.rows.stored import Rows

DRAWS = 19
ROWS_FOR_EACH_UNKNOWN = 20  # with fewer, the noise is not yet normal and the fit hides much of it
Z95 = float(ndtri(0.975))


class Confidence:
    """How far to trust `result`, about whose point the tracks' past tallies are expanded."""

    def __init__(self, model: Model, tracks: Sequence[Track], result: Result, options: Options):
        self.model, self.tracks, self.result, self.options = model, tracks, result, options
        rng = np.random.default_rng(options.seed)
        self._noise = [_draws(track.past, rng) for track in tracks]
        self._rounding = sum(
            tied * width * result.terms[model.terms.index(term)].multiplier
            for track in tracks
            for term, tied, width in zip(track.stage.terms, track.tied, track.stage.widths, strict=True)
        )
        self._ceilings = sum(map(_ceilings, tracks, self._noise), np.zeros(DRAWS))
        self._early = any(t.past.count < ROWS_FOR_EACH_UNKNOWN * len(t.stage.theta) for t in tracks)

    def rough_gap(self) -> float:
        """The bound that needs no solves, since it gives the small part no credit."""
        return np.inf if self._early else float(self._ceilings.max() + self._rounding)

    def gap(self, enough: float = np.inf) -> float:
        """The bound; or a part of it, as soon as that exceeds `enough`."""
        if self._early:
            return np.inf
        worst = 0.0
        for draw in np.argsort(-self._ceilings, kind="stable"):
            if worst >= self._ceilings[draw] or worst + self._rounding > enough:
                break
            pairs = zip(self.tracks, self._noise, strict=True)
            worst = max(worst, self._gap_in([track.past.shaken(noise[draw]) for track, noise in pairs]))
        # Old rows were folded at old points. If the latest rows alone find a gap that their noise does not
        # explain, then those quadratics have gone stale or the stream has drifted.
        ratio = max(track.past.count / track.last.count for track in self.tracks)
        if ratio > 1 and worst + self._rounding <= enough:
            latest = self._gap_in([track.last for track in self.tracks])
            worst = latest if latest > max(ratio - 1, 1) * worst else worst
        return float(worst + self._rounding)

    @cached_property
    def sums(self) -> dict[int, tuple[float, float, float]]:
        """For each bounded sum with a stream in it: its estimate, the 95% error, and the size of a row."""
        pairs = list(zip(self.model.terms, self.result.terms, strict=True))
        bounds = [
            term.bound for term, _ in pairs if term.bound is not None and not isinstance(term.rows, Rows)
        ]
        return {
            bound: (sum(own.value for term, own in pairs if term.bound == bound), *self._noise_in(bound))
            for bound in bounds
        }

    @property
    def residual(self) -> float:
        """The most by which a sum may exceed its bound, relative to its rows."""
        excesses = [(mean + error - self.result.x[j], size) for j, (mean, error, size) in self.sums.items()]
        return max([0.0, *(excess / size for excess, size in excesses if size)])

    @property
    def size(self) -> float:
        """What the gap is relative to. An objective near zero is measured against its rows.

        If they vanish too, what is left is the change in a row when θ is wrong in its eighth digit.
        """
        floor = 0.0
        for track in self.tracks:
            if all(term.bound is None for term in track.stage.terms):
                variances = track.past.covariance().diagonal()[len(track.stage.terms) :] / track.past.count
                floor += 1e-8 * float(np.sqrt(np.abs(variances)) @ np.abs(track.stage.theta))
        return max(abs(self.result.objective), 1e-2 * self._noise_in(None)[1], floor)

    def _noise_in(self, bound: int | None) -> tuple[float, float]:
        variance = size = 0.0
        for track in self.tracks:
            own = np.flatnonzero([term.bound == bound for term in track.stage.terms])
            variance += track.past.covariance()[np.ix_(own, own)].sum() / track.past.count**2
            size += track.past.magnitudes()[own].sum()
        return Z95 * float(max(variance, 0.0)) ** 0.5, float(size)

    def _gap_in(self, tallies: Sequence[Tally]) -> float:
        """The point's gap, if these tallies were the truth."""
        here = self.result.objective
        for track, tally in zip(self.tracks, tallies, strict=True):
            changes = tally.value / tally.count - track.past.value / track.past.count
            here += float(changes @ [term.bound is None for term in track.stage.terms])
        best = solve_tallies(self.model, self.result.x, self.tracks, tallies, self.options, step=False)
        return here - best.objective if best.status in SOLVED else np.inf


def _draws(tally: Tally, rng: np.random.Generator) -> Array:
    """Noise in the sums, by a Latin hypercube, so that the bound varies little from seed to seed."""
    covariance = tally.covariance()
    scale = np.sqrt(np.maximum(covariance.diagonal(), 1e-150))
    sizes, axes = np.linalg.eigh(np.clip(covariance / scale / scale[:, None], -1, 1))
    quantiles = ndtri((np.arange(DRAWS) + 0.5) / DRAWS)
    normal = rng.permuted(np.tile(quantiles / quantiles.std(), (len(scale), 1)), axis=1)
    return ((axes * np.sqrt(np.where(sizes > 1e-13 * sizes[-1], sizes, 0))) @ normal).T * scale


def _ceilings(track: Track, noise: Array) -> Array:
    """½ ξᵀH⁻¹ξ for each draw. Noise in a constraint has no such limit."""
    tally, terms = track.past, track.stage.terms
    if any(term.bound is not None for term in terms):
        return np.full(DRAWS, np.inf)
    scale = np.sqrt(np.maximum(tally.curvature.diagonal(), 1e-100))
    unit = tally.curvature / scale / scale[:, None] + 1e-12 * np.eye(len(scale))
    pulls = noise[:, len(terms) :] / scale
    return np.einsum("kd,dk->k", pulls, np.linalg.solve(unit, pulls.T)) / (2 * tally.count)
