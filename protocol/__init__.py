"""Internal: settings, messages, errors, the control plane and the handoff's state machines."""
