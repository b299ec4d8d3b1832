"""The ways in which KV pages cross between two workers."""
