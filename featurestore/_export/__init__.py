"""A view's rows for other tools: as Parquet, as .npy, or as an Arrow stream."""
