"""Internal: moves KV between workers. Either role can be a receiver and a holder."""
