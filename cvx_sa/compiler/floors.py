"""A V above a floor, as in the CVaR of absolute residuals, is two hinges, which cost less than a maximum.

If the arms a and b meet at the same height h in every row, then max(a, b, 0) is the least
v + pos(a − v) + pos(b − v) over v >= max(h, 0), and one unknown v serves all rows.
"""

from itertools import permutations

from cvx_sa.compiler.affine import Affine
from cvx_sa.compiler.functions import OFFSET, Mark, RowFunction, Score, Summand
from cvx_sa.compiler.small import Small
from cvx_sa.losses.piecewise_linear import Hinge, Maximum


def with_hinges_for_floors(function: RowFunction, small: Small) -> RowFunction:
    """For a function that is bounded from above."""
    return RowFunction(function.linear) + RowFunction.sum(
        _as_hinges(summand, small) or RowFunction(Score(), (summand,)) for summand in function.summands
    )


def _as_hinges(summand: Summand, small: Small) -> RowFunction | None:
    loss, weight, scores = summand
    # A constraint's duals are read off the slopes of its own piece, which the hinges would not keep apart.
    if not isinstance(loss, Maximum) or len(scores) != 3 or any(score.only(Mark) for score in scores):
        return None
    for floor, a, b in permutations(scores):
        if (height := _meeting_height(a - floor, b - floor)) is not None:
            level = floor + Score.shared(small.above([Affine.fixed(0.0), height], 1))
            hinges = RowFunction.sum(RowFunction.of(Hinge(), arm - level) for arm in (a, b))
            return (RowFunction(level) + hinges) * weight
    return None


def _meeting_height(a: Score, b: Score) -> Affine | None:
    """None unless the scores move against each other, and are equal at the same height in every row."""
    share = b.share_of(a)
    if share is None or share.number is None or share.number >= 0:
        return None
    pieces = []
    for key, coefficient in ((b - a * share) * (1 / (1 - share.number))).items():
        data, theta = (None, Affine.fixed(1.0)) if key == OFFSET else key
        if data is not None or coefficient.number is None or not isinstance(theta, Affine):
            return None
        pieces.append(theta * coefficient.number)
    return Affine.sum(pieces)
