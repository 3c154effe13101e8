"""Estimators that learn from minibatches, through `partial_fit`."""
