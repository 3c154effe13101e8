"""What the scikit-learn and xgboost adapters share: rows in minibatches, here or on a cluster."""
