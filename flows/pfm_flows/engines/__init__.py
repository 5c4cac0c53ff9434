"""Start, use and stop Ray and Prefect."""
