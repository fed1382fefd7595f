"""Losses, penalties, constraints and the calculus that combines them.

Importing any module of this package runs this file first, so `CALCULUS` is complete before a function is created.
"""

from resolvent.functions.calculus.composition import Composed
from resolvent.functions.calculus.conjugate import Conjugate
from resolvent.functions.calculus.envelope import Envelope, Translated
from resolvent.functions.calculus.scaling import Scaled
from resolvent.functions.calculus.sums import Sum
from resolvent.functions.function import CALCULUS
from resolvent.functions.prox_solvers.iterative_prox import compute_iterative_prox

CALCULUS.compose = Composed
CALCULUS.conjugate = Conjugate
CALCULUS.envelope = Envelope
CALCULUS.translate = Translated
CALCULUS.scale = Scaled
CALCULUS.add = Sum
CALCULUS.compute_iterative_prox = compute_iterative_prox
