"""Disaggregated LLM serving. What this package exports is the whole public Python API."""
