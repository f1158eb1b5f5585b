"""The specialised solvers, likeliest winner first.

A peer takes an instance, puts its data in the layout that it likes best, and returns `run(tol) -> w`.
Only `run` is timed.
"""

import importlib.util
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import celer
import cvqp
import cvxpy as cp
import glum
import numpy as np
import scipy.optimize
import scipy.sparse as sp
import skglm
from scipy.special import expit
from sklearn import linear_model, svm

MANY = 100_000  # iterations: tolerances and the cap end a run


def by_column(X):
    return sp.csc_matrix(X) if sp.issparse(X) else np.asfortranarray(X)


def by_row(X):
    return sp.csr_matrix(X) if sp.issparse(X) else np.ascontiguousarray(X)


def estimator(build, layout, **fixed):
    """A peer in scikit-learn's style. `build(instance)` gives its class with the model's settings."""

    def peer(instance):
        X, model = layout(instance.X), build(instance)
        return lambda tol: model(tol=tol, fit_intercept=False, **fixed).fit(X, instance.y).coef_.T.squeeze()

    return peer


def with_alpha(model):
    return lambda instance: partial(model, alpha=instance.penalty)


def with_c(model):
    return lambda instance: partial(model, C=1 / (instance.rows * instance.penalty))


def plain(model, **settings):
    return lambda instance: partial(model, **settings)


def skglm_peer(datafit, solver):
    def peer(instance):
        X, penalty = by_column(instance.X), skglm.penalties.L1(0.0)

        def run(tol):
            method = solver(tol=tol, fit_intercept=False, max_iter=MANY)
            return (
                skglm.GeneralizedLinearEstimator(datafit(instance), penalty, method).fit(X, instance.y).coef_
            )

        return run

    return peer


def glum_peer(family, penalised=False):
    def peer(instance):
        X, y = by_column(instance.X), instance.y > 0 if family == "binomial" else instance.y
        settings = {"alpha": instance.penalty if penalised else 0, "l1_ratio": 1, "fit_intercept": False}
        model = partial(glum.GeneralizedLinearRegressor, family=family, max_iter=1000, **settings)
        return lambda tol: model(gradient_tol=tol).fit(X, y).coef_

    return peer


def huber_lbfgs(instance):
    X, y = instance.X, instance.y

    def loss(w):
        residuals = X @ w - y
        inner = np.clip(residuals, -instance.limit, instance.limit)
        return inner @ (2 * residuals - inner) / len(y), 2 * (inner @ X) / len(y)

    start = np.zeros(instance.features)
    return lambda tol: scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B", tol=tol).x


def slsqp(loss, start, **limits):
    settings = {"jac": True, "method": "SLSQP", "options": {"maxiter": MANY}}
    return lambda tol: scipy.optimize.minimize(loss, start, tol=tol, **settings, **limits).x


def kelly_slsqp(instance):
    X, assets = instance.X, instance.features

    def loss(w):
        growth = 1 + X @ w
        return -np.log(growth).mean(), -((1 / growth) @ X) / len(X)

    budget = {"type": "eq", "fun": lambda w: w.sum() - 1, "jac": np.ones_like}
    return slsqp(loss, np.full(assets, 1 / assets), bounds=[(0, 1)] * assets, constraints=budget)


def neyman_pearson_slsqp(instance):
    positives, negatives = instance.positives, instance.negatives

    def loss(w):
        scores = -(positives @ w)
        return np.logaddexp(0, scores).mean(), -(expit(scores) @ positives) / len(scores)

    alarms = {
        "type": "ineq",
        "fun": lambda w: instance.limit - np.logaddexp(0, negatives @ w).mean(),
        "jac": lambda w: -(expit(negatives @ w) @ negatives) / len(negatives),
    }
    return slsqp(loss, np.zeros(instance.features), constraints=alarms)


def run_cvqp(instance, P, q, losses, limit):
    """The first unknowns are the weights, on the simplex."""
    assets = instance.features
    B = sp.csr_matrix(np.vstack([np.arange(len(q)) < assets, np.eye(assets, len(q))]))
    lower, upper = np.r_[1.0, np.zeros(assets)], np.ones(assets + 1)

    def run(tol):
        settings = cvqp.Settings(abstol=tol / 10, reltol=tol)
        return cvqp.solve(P, q, losses, B, lower, upper, instance.level, limit, settings=settings).x[:assets]

    return run


def cvar_qp_cvqp(instance):
    return run_cvqp(instance, instance.covariance, -instance.mean, -instance.X, instance.limit)


def minimum_cvar_cvqp(instance):
    """The least t with CVaR(losses − t) <= 0."""
    losses = -np.column_stack([instance.X, np.ones(instance.rows)])
    return run_cvqp(instance, None, np.r_[np.zeros(instance.features), 1.0], losses, 0.0)


def quantreg(method):
    """R starts and reads the data before the clock does, then answers each tolerance on a pipe."""

    def peer(instance):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "table"
            np.vstack([instance.y, instance.X.T]).tofile(path)
            script = Path(__file__).with_name("quantreg.R")
            arguments = map(str, (script, path, instance.rows, instance.features, instance.level, method))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            session = subprocess.Popen(["Rscript", *arguments], **pipes)
            session.stdout.readline()

        def run(tol):
            print(tol, file=session.stdin, flush=True)
            return np.array(session.stdout.readline().split(), dtype=float).reshape(instance.shape)

        return run

    return peer


def ipopt(instance):
    def run(tol):
        problem, w = instance.problem()
        problem.solve(nlp=True, solver=cp.IPOPT, tol=tol, print_level=0, sb="yes")
        return w.value

    return run


def sklearn_solvers(build, *solvers):
    return {f"scikit-learn {name}": estimator(build, by_row, solver=name, max_iter=MANY) for name in solvers}


LOGISTIC = linear_model.LogisticRegression
L1_LOGISTIC = {
    "liblinear": estimator(with_c(LOGISTIC), by_row, solver="liblinear", l1_ratio=1, max_iter=MANY),
    "skglm": estimator(with_alpha(skglm.SparseLogisticRegression), by_column, max_iter=MANY),
    "celer": estimator(with_c(celer.LogisticRegression), by_column, max_iter=1000),
}
IPOPT = {"CVXPY nlp=True, IPOPT": ipopt} if importlib.util.find_spec("cyipopt") else {}
QUANTREG = {f"R quantreg {name}": quantreg(name) for name in ("pfn", "fnb") if shutil.which("Rscript")}

PEERS = {
    "lasso": {
        "scikit-learn Gram": estimator(
            with_alpha(linear_model.Lasso), by_column, precompute=True, copy_X=False, max_iter=MANY
        ),
        "skglm": estimator(with_alpha(skglm.Lasso), by_column, max_iter=MANY),
        "celer": estimator(with_alpha(celer.Lasso), by_column),
        "glum": glum_peer("normal", penalised=True),
    },
    "logistic": {
        **sklearn_solvers(plain(LOGISTIC, C=np.inf), "newton-cholesky", "lbfgs"),
        "glum": glum_peer("binomial"),
        **IPOPT,
    },
    "l1-logistic": {"glum": glum_peer("binomial", penalised=True), **L1_LOGISTIC},
    "poisson": {
        **sklearn_solvers(plain(linear_model.PoissonRegressor, alpha=0), "newton-cholesky", "lbfgs"),
        "glum": glum_peer("poisson"),
        **IPOPT,
    },
    "huber": {
        "SciPy L-BFGS-B": huber_lbfgs,
        "skglm": skglm_peer(lambda instance: skglm.datafits.Huber(instance.limit), skglm.solvers.AndersonCD),
    },
    "svm": {"liblinear": estimator(with_c(svm.LinearSVC), by_row, loss="hinge", max_iter=100 * MANY)},
    "quantile": QUANTREG,
    "neyman-pearson": {"SciPy SLSQP": neyman_pearson_slsqp, **IPOPT},
    "kelly": {"SciPy SLSQP": kelly_slsqp, **IPOPT},
    "cvar": {"cvqp": minimum_cvar_cvqp},
    "cvar-qp": {"cvqp": cvar_qp_cvqp},
    "multinomial": sklearn_solvers(with_c(LOGISTIC), "newton-cg", "lbfgs", "newton-cholesky"),
    "sparse-logistic": L1_LOGISTIC,
}
