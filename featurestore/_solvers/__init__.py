"""Exact solvers of linear models and PCA, from streamed passes. None imports scikit-learn."""
