"""Extraction: a model run over a data set, into a store."""
