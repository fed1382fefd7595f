"""Newton's method on an identified manifold."""
