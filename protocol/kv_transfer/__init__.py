"""The messages and state machines by which KV pages move between workers."""
