"""Takes the command lines and config files that were written for vLLM."""
