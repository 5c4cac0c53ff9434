"""Read, filter and deduplicate documents, a piece at a time."""
