"""The loader: epochs of tensors, shared among ranks and workers, and resumable at any batch."""
