"""Token Parquet, and the batches that are read from it."""
