"""Queues requests, places them on workers, and places them again after a failure."""
