"""Internal: moves messages between processes, and bytes between their pools."""
