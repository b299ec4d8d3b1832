"""Internal: settings, messages, errors and the handoff's state machines. It does no I/O."""
