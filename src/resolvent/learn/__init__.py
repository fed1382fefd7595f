"""Sparse and low-rank estimators for scikit-learn."""
