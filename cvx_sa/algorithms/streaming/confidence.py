"""A 95% upper bound on the gap of a point learnt from streams.

The true problem differs from the tallies by noise in each term's value and gradient, whose covariance they
hold, and from the kept rows by how often each comes. Each draw of that noise gives a problem that might be
the true one, and the point's gap in it. A new draw exceeds the largest of 19 one time in 20. Without
constraints a gap is ½ ξᵀH⁻¹ξ, the sandwich formula; solving for it lets constraints and penalties count,
however weakly they bind.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from cvx_sa.algorithms.streaming.kinks import KinkSample
from cvx_sa.algorithms.streaming.softening import narrow_zone
from cvx_sa.algorithms.streaming.surrogate import SOLVED, Version, solve_versions
from cvx_sa.algorithms.streaming.track import Track
from cvx_sa.arrays import Array
from cvx_sa.model import Model
from cvx_sa.options import Options
from cvx_sa.report import Result
from cvx_sa.rows.stored import Rows

DRAWS = 19
EXACT_DRAWS = 3  # of those, solved with the kept rows as they are
AGREEMENT = 0.4  # the part of the gap by which the quadratics may differ from them
DOUBT = 0.01  # the part of the held rows' curvature that is trusted in choosing them
#: A factor on the noise's variance. The curvature and the noise are estimates, and a solve stops when its
#: bound happens to be low. Without it, the bound covers nine gaps in ten on real tables.
CAUTION = 1.5
STALENESS = 1 / 3  # the error allowed for in a row's curvature, on the way from where it was folded
ROWS_FOR_EACH_UNKNOWN = 20  # with fewer, the noise is not yet normal and the fit hides much of it
Z95 = float(ndtri(0.975))


class Draws:
    """Versions of one stream that might be the true one."""

    def __init__(self, track: Track, rng: np.random.Generator):
        self.track, self.folded = track, track.folded()
        self._noise = _normal(CAUTION * track.past.covariance(), rng)
        self._times = _resampled((DRAWS, track.held_count), rng)
        self._seed = int(rng.integers(2**63)) if track.sample.pieces else 0
        self._all_noise = (
            self._noise + (self._times - 1) @ track.stage.parts(track.held) if track.held else self._noise
        )

    def quadratic(self, draw: int) -> Version:
        """With no rows kept, which is quick to solve."""
        return Version(self.folded, self.folded.past.shaken(self._all_noise[draw]))

    def exact(self, draw: int) -> Version:
        near = _resampled(self.track.sample.size, np.random.default_rng([self._seed, draw]))
        return Version(self.track, self.track.past.shaken(self._noise[draw]), self._times[draw], near)

    def gains(self, trust: float) -> Array:
        """½ ξᵀH⁻¹ξ for each draw, where H has this fraction of the held rows' curvature."""
        curvature = trust * self.folded.past.curvature + (1 - trust) * self.track.past.curvature
        scale = np.sqrt(np.maximum(curvature.diagonal(), 1e-100))
        unit = curvature / scale / scale[:, None] + 1e-12 * np.eye(len(scale))
        pulls = self._all_noise[:, -len(scale) :] / scale
        return np.einsum("kd,dk->k", pulls, np.linalg.solve(unit, pulls.T)) / (2 * self.track.count)

    def ceilings(self) -> Array:
        """On the gaps in the quadratic versions. Noise in a constraint has no such limit."""
        is_bounded = any(term.bound is not None for term in self.track.stage.terms)
        return np.full(DRAWS, np.inf) if is_bounded else self.gains(1.0)


class Confidence:
    """How far to trust `result`, about whose point the tracks' past tallies are expanded."""

    def __init__(self, model: Model, tracks: Sequence[Track], result: Result, options: Options):
        self.model, self.tracks, self.result, self.options = model, tracks, result, options
        rng = np.random.default_rng(options.seed)
        self._draws = [Draws(track, rng) for track in tracks]
        prices = {term: own.multiplier for term, own in zip(model.terms, result.terms, strict=True)}
        self._bias = sum(_biases(track) @ [prices[term] for term in track.stage.terms] for track in tracks)
        self._ceilings = np.sum([draws.ceilings() for draws in self._draws], axis=0)
        self._early = any(t.count < ROWS_FOR_EACH_UNKNOWN * len(t.stage.theta) for t in tracks)

    def rough_gap(self) -> float:
        """An estimate of the bound that needs no solves, and gives the small part no credit."""
        return np.inf if self._early else float(self._ceilings.max() + self._bias)

    def gap(self, enough: float = np.inf) -> float:
        """The bound; or a part of it, as soon as that exceeds `enough`."""
        if self._early:
            return np.inf
        worst = self._worst_draw(enough - self._bias)
        if worst <= enough - self._bias:
            worst = self._with_latest_rows(worst)
        return float(worst + self._bias)

    def _worst_draw(self, enough: float) -> float:
        """The curvature of kept rows may end just beside the point, so the draws that would gain most by that
        are solved on the rows themselves. So are all the others, unless the quadratics agree."""
        worst, agrees, left = 0.0, True, np.argsort(-self._ceilings, kind="stable").tolist()
        if any(track.keeps_rows for track in self.tracks):
            gains = np.sum([draws.gains(DOUBT) for draws in self._draws], axis=0)
            for rank, draw in enumerate(np.argsort(-gains, kind="stable")):
                if worst > enough or (agrees and rank == EXACT_DRAWS):
                    break
                exact = self._gap_in([draws.exact(draw) for draws in self._draws])
                worst = max(worst, exact)
                left.remove(draw)
                if agrees and worst <= enough:
                    quadratic = self._gap_in([draws.quadratic(draw) for draws in self._draws])
                    agrees = abs(quadratic - exact) <= AGREEMENT * max(worst, abs(exact))
        for draw in left:
            if worst < self._ceilings[draw] and worst <= enough:
                worst = max(worst, self._gap_in([draws.quadratic(draw) for draws in self._draws]))
        return worst

    def _with_latest_rows(self, worst: float) -> float:
        """Old rows were folded at old points. If the latest rows alone find a gap that their noise does not
        explain, then those quadratics have gone stale or the stream has drifted."""
        ratio = max(track.past.count / track.last.count for track in self.tracks)
        if ratio <= 1:
            return worst
        explained = max(ratio - 1, 1) * worst
        if any(track.sample.pieces for track in self.tracks):  # a quick look without it often suffices
            quick = [Version(replace(track, sample=KinkSample()), track.last) for track in self.tracks]
            if self._gap_in(quick) + worst / 2 <= explained:
                return worst
        latest = self._gap_in([Version(track, track.last) for track in self.tracks]) + worst / 2
        return latest if latest > explained else worst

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
        for track in (draws.folded for draws in self._draws):
            if all(term.bound is None for term in track.stage.terms):
                variances = track.past.covariance().diagonal()[len(track.stage.terms) :] / track.count
                floor += 1e-8 * float(np.sqrt(np.abs(variances)) @ np.abs(track.stage.theta))
        return max(abs(self.result.objective), 1e-2 * self._noise_in(None)[1], floor)

    def _noise_in(self, bound: int | None) -> tuple[float, float]:
        variance = size = 0.0
        for track in (draws.folded for draws in self._draws):
            own = np.flatnonzero([term.bound == bound for term in track.stage.terms])
            variance += track.past.covariance()[np.ix_(own, own)].sum() / track.count**2
            size += track.past.magnitudes()[own].sum()
        return Z95 * float(max(variance, 0.0)) ** 0.5, float(size)

    def _gap_in(self, versions: Sequence[Version]) -> float:
        """The point's gap, if these were the true streams."""
        here = self.result.objective
        for track, version in zip(self.tracks, versions, strict=True):
            changes = version.values() - Version(track, track.past).values()
            here += float(changes @ [term.bound is None for term in track.stage.terms])
        best = solve_versions(self.model, self.result.x, versions, self.options, step=False)
        return here - best.objective if best.status in SOLVED else np.inf


def _biases(track: Track) -> Array:
    """For each term, what its quadratic may cost apart from noise: by rounding ties, and by going stale."""
    energies = track.lag * (track.past.curvature @ track.lag) / (2 * track.count)
    stale = np.array([energies[span].sum() for span in track.stage.spans])
    stage = track.stage
    zones = np.array(
        [narrow_zone(term.loss, width) for term, width in zip(stage.terms, stage.widths, strict=True)]
    )
    rounding = track.trusts * stage.widths + zones / 4  # the sample takes a narrow zone for a corner
    return rounding * stage.crowds + track.trusts * STALENESS**2 * stale


def _resampled(shape: int | tuple[int, int], rng: np.random.Generator) -> Array:
    """How often each row counts."""
    return CAUTION * rng.poisson(1 / CAUTION, shape)


def _normal(covariance: Array, rng: np.random.Generator) -> Array:
    """Draws by a Latin hypercube, so that the bound varies little from seed to seed."""
    scale = np.sqrt(np.maximum(covariance.diagonal(), 1e-150))
    sizes, axes = np.linalg.eigh(np.clip(covariance / scale / scale[:, None], -1, 1))
    quantiles = ndtri((np.arange(DRAWS) + 0.5) / DRAWS)
    normal = rng.permuted(np.tile(quantiles / quantiles.std(), (len(scale), 1)), axis=1)
    return ((axes * np.sqrt(np.where(sizes > 1e-13 * sizes[-1], sizes, 0))) @ normal).T * scale
