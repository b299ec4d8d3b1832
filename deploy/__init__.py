"""Internal: runs the controller and the workers under Ray."""
