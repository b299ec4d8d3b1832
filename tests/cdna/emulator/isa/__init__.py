"""What each instruction does, with one module for each family of them.

A decoder takes an `Instruction` and returns the function that executes it. It raises LookupError
for an opcode that it does not know, and leaves in the instruction any modifier that it does not.
"""
