"""The processes of a Ray cluster: its driver, and each worker's ranks."""
