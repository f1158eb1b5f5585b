"""From a CVXPY problem to a model, and back.

respell       the tree is rewritten once: Python loops become vector expressions (loops)
slacks        per-row variables are replaced by what their constraints make them (substitution)
walk          reductions over rows become terms (sums, reader, compositions, closing, terms)
exact, small  what is left becomes the small part, through CVXPY's reductions if need be (general)
compiled      a result becomes values and duals (recovery)
tape          the same row functions, differentiated for the oracles (steps)
"""

from cvx_sa.compiler.compiled import Compiled
from cvx_sa.compiler.compiler import Compiler, compile_problem

__all__ = ["Compiled", "Compiler", "compile_problem"]
