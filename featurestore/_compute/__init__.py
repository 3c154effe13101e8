"""Streaming passes over rows, here or on a cluster, which learners, search and statistics share."""
