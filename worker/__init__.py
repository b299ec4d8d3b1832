"""A worker's process: an engine, a transport and a role, on one loop. It needs no Ray."""
