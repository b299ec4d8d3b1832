"""Runs the assembly that Triton emits for AMD's gfx942 and gfx950 on a CPU.

    with emulating("gfx950"):
        kernel[grid](x, out)  # The tensors are on the host.

It computes results and nothing else: there is no timing, and every memory access completes at
once. Names follow AMD's CDNA3 and CDNA4 ISA manuals. To read it, follow one launch:

    launches.py   catches the launch, and has Triton compile it for a card of cards.py
    assembly.py   parses the text
    dispatch.py   sets up the kernel's arguments, its waves (waves.py) and its memory (memory.py)
    program.py    decodes each instruction into a function, and follows the branches
    isa/          says what each instruction does
"""
