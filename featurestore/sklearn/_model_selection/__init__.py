"""Cross-validation and searches, whose folds and candidates share passes."""
