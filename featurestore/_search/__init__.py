"""Neighbours: the exact search, the index and the audit."""
