"""What knows nothing of stores: arguments, threads, progress bars, ragged arrays."""
