"""Internal: the prefill role. It takes grants, computes prompts and sends pages."""
