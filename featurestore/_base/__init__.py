"""Pieces that know nothing of stores: arguments, threads, progress bars, ragged arrays."""
