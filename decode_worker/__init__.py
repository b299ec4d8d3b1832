"""Internal: the decode role. It owns requests, verifies received pages and streams tokens."""
