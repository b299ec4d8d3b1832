"""Executes the scheduler's output on a device."""
