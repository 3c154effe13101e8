"""Statistics of a view's columns."""
