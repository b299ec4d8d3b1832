"""Internal: config, wire messages, errors and the handoff state machines. No I/O, no torch."""
