"""Finds registers that Hopper's assembly overwrites while a matrix instruction may still read them.

Such a race corrupts results only now and then, so no run on a GPU can rule it out.
"""

import re
import subprocess
import tempfile

from hardware.vendor import triton_modules

INSTRUCTION = re.compile(r"\*/\s+(@!?U?P\w+ )?([A-Z][\w.]*) ?(.*?) ?;")


def disassemble(cubin):
    nvdisasm = triton_modules()[0].knobs.nvidia.nvdisasm.path
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([nvdisasm, "-c", file.name], text=True)


def written(opcode, operands):
    found = re.match(r"(?:P\w+, )?R(\d+)\b", operands)
    if not found or "SETP" in opcode:
        return set()
    parts = set(opcode.split("."))
    if "LDSM" in parts:
        width = 4 if "4" in parts else 2 if "2" in parts else 1
    else:
        width = 4 if "128" in parts else 2 if parts & {"64", "WIDE", "CS2R"} else 1
    return set(range(int(found[1]), int(found[1]) + width))


def overwritten_operands(assembly):
    """Follows every path, with the left operands of each group that has not been waited for."""
    code, labels = [], {}
    for line in assembly.splitlines():
        if line.startswith(".L_"):
            labels[line.rstrip(":")] = len(code)
        elif found := INSTRUCTION.search(line):
            code.append(found.groups())
    hazards, met, paths = set(), set(), [(0, (frozenset(),))]
    while paths:
        at, groups = state = paths.pop()
        if state in met or at == len(code):
            continue
        met.add(state)
        predicate, opcode, operands = code[at]
        if "GMMA" in opcode:
            if left := re.match(r"R\d+, R(\d+)", operands):
                groups = *groups[:-1], groups[-1] | set(range(int(left[1]), int(left[1]) + 4))
            if "gsb0" in operands:  # This commits the group.
                groups = *groups[-16:], frozenset()
        elif opcode == "WARPGROUP.DEPBAR.LE":
            groups = groups[-1 - int(operands.split()[-1], 16) :]
        elif any(group & written(opcode, operands) for group in groups):
            hazards.add(f"{opcode} {operands}")
        if opcode.startswith("BRA"):
            paths.append((labels[re.search(r"\.L_\w+", operands)[0]], groups))
        if predicate or not (opcode == "EXIT" or (opcode == "BRA" and operands.startswith("`"))):
            paths.append((at + 1, groups))
    return sorted(hazards)
