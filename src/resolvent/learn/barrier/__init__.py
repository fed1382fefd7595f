"""A dense interior-point method for small penalised least-squares problems that the fast solvers cannot certify."""
