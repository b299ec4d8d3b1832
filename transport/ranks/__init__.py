"""Spreads a transfer over a worker's tensor-parallel ranks."""
