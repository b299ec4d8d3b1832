"""Internal: builds workers, and runs them under Ray."""
