"""CVXPY for problems with millions of rows, or endless ones. Importing it registers the solver SA_IPM."""

from cvx_sa.backend import SA_IPM
from cvx_sa.compare import compare
from cvx_sa.explain import explain
from cvx_sa.modeling.data import data
from cvx_sa.modeling.expectation import chance, expectation, sample_average
from cvx_sa.modeling.noisy import noisy
from cvx_sa.modeling.smooth_abs import smooth_abs
from cvx_sa.modeling.stream import Stream
from cvx_sa.online import Online
from cvx_sa.oracles import oracles
from cvx_sa.report import Report

__all__ = [
    "SA_IPM",
    "Online",
    "Report",
    "Stream",
    "chance",
    "compare",
    "data",
    "expectation",
    "explain",
    "noisy",
    "oracles",
    "sample_average",
    "smooth_abs",
]
