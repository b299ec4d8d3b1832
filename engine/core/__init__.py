"""Scheduling and KV cache management. Everything here is in integers, with no tensors."""
