"""Programs without P that decide feasibility and boundedness.

With P the embedding nears a certificate only as fast as √τ falls, and may stall short of it.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array
from cvx_sa.ipm.program import Program


def constraints_only(program: Program) -> Program:
    hinges = tuple(
        replace(block, weight=0 * block.weight) if block.weight is not None and block.row is None else block
        for block in program.hinges
    )
    zeros = np.zeros(program.size)
    return replace(program, P=0 * program.P, q=zeros, l1=zeros, constant=0.0, hinges=hinges)


def rays_only(program: Program) -> Program:
    """The program seen from far away, where P is the constraint Px = 0. Its value is 0 or −∞."""
    curved = sp.csr_array(program.P)[program.P.diagonal() > 0]
    count = curved.shape[0]

    def homogeneous(v: Array) -> Array:
        return np.where(np.isfinite(v), 0, v)

    return replace(
        constraints_only(program),
        origin=None,
        q=program.q,
        l1=program.l1,
        kink=np.zeros(program.size),
        lower=homogeneous(program.lower),
        upper=homogeneous(program.upper),
        G=sp.vstack([curved, sp.csr_array(program.G)], format="csr"),
        h=np.concatenate([np.zeros(count), homogeneous(program.h)]),
        cones=replace(program.cones, zero=count + program.cones.zero),
        hinges=tuple(
            replace(
                block, offset=homogeneous(block.offset), row=None if block.row is None else block.row + count
            )
            for block in program.hinges
        ),
    )
