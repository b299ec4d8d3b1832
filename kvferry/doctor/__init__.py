"""`kvferry doctor`, which checks a machine before it serves."""
