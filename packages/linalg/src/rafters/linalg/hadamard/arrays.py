"""Hadamard matrices from four circulants. Stored weights depend on them, so they never change."""

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.int8]

# By order: the first half of the first rows of Williamson's symmetric A, B, C and D.
WILLIAMSON = {
    92: ("+--+-+-+++++", "+--++-+-+-++", "+++---++--++", "+--+--+++---"),
    116: ("+--+-++---+++++", "+-+-++---+--+++", "+++-++-++++---+", "+-+-+----++-++-"),
    172: (
        "+---++--++++-+-+++-++-",
        "++---++++-+--+--++----",
        "+++-+-++--+-+-++++-+--",
        "++-++++++----+-+--++-+",
    ),
}

# The Turyn-type sequences X, Y, Z and W of Kharaghani and Tayfeh-Rezaie, "A Hadamard matrix of
# order 428" (2005).
TURYN = {
    428: (
        "+++----++-+-+-----++++-++-++++----+-",
        "+-+++++--+-+--+--++--++++-++++---++-",
        "+-+++++-+--++++-+++-++--+++-+--+---+",
        "+++-+-----++--+-+++--+-+-+++-++++-+",
    )
}


def williamson(order: int) -> Matrix:
    a, b, c, d = (_circulant(_signs(half + half[:0:-1])) for half in WILLIAMSON[order])
    return np.block([[a, b, c, d], [-b, a, -d, c], [-c, d, a, -b], [-d, -c, b, a]])


def goethals_seidel(order: int) -> Matrix:
    """The four rows' aperiodic autocorrelations add up to zero, and so their periodic ones do."""
    x, y, z, w = map(_signs, TURYN[order])
    rows = ((z, w, x), (z, w, -x), (z, -w, y), (z, -w, -y))
    a, b, c, d = (_circulant(np.concatenate(parts)) for parts in rows)
    br, cr, dr, btr, ctr, dtr = (m[:, ::-1] for m in (b, c, d, b.T, c.T, d.T))
    return np.block(
        [[a, br, cr, dr], [-br, a, -dtr, ctr], [-cr, dtr, a, -btr], [-dr, -ctr, btr, a]]
    )


def _signs(text: str) -> Matrix:
    return np.array([1 if sign == "+" else -1 for sign in text], np.int8)


def _circulant(first_row: Matrix) -> Matrix:
    return np.stack([np.roll(first_row, shift) for shift in range(len(first_row))])
