"""How the ranks of one worker find each other and exchange tensors."""
