"""Linear models, fitted exactly by `_solvers/`."""
