"""Internal: the scheduler, which decides in integers, and the runner, which executes in tensors."""
