"""Reads the assembly that LLVM prints for one kernel."""

import re
from collections import defaultdict
from typing import Any

import yaml

# A word ends at a space or a comma, unless that stands inside brackets.
WORD = re.compile(r"(?:[^\s,\[(]|\[[^\]]*\]|\([^)]*\))+")
MODIFIER = re.compile(r"([a-z_0-9]{3,}):(.+)")
FLAGS = {"clamp", "idxen", "lds", "nt", "offen", "row_half_mirror", "row_mirror", "sc0", "sc1"}


class Instruction:
    """One line, such as `ds_read_b64 v[0:1], v2 offset:16`: an opcode, operands and modifiers."""

    def __init__(self, text: str) -> None:
        self.opcode, *words = WORD.findall(text)
        self.operands: list[str] = []
        self.modifiers: dict[str, Any] = {}
        for word in words:
            if match := MODIFIER.fullmatch(word):
                self.modifiers[match[1]] = _modifier_value(match[2])
            elif word in FLAGS:
                self.modifiers[word] = 1
            else:
                self.operands.append(word)

    def take(self, modifier: str, default: Any = None) -> Any:
        """Remove a modifier and return its value. A decoder must take all that it understands."""
        return self.modifiers.pop(modifier, default)


def _modifier_value(text: str) -> int | list[int] | str:
    if text.startswith("["):
        return [int(number) for number in text[1:-1].split(",")]
    return int(text, 0) if re.match(r"-?\d", text) else text


class Assembly:
    """A kernel's instructions, labels and loops, and the resources that it declares."""

    def __init__(self, text: str) -> None:
        code, _, declarations = text.partition(".amdhsa_kernel")
        self.lines: list[str] = []
        self.labels: dict[str, int] = {}
        loops: dict[str, list[str]] = defaultdict(list)
        block, header = "", ""
        for line in code.splitlines():
            # LLVM's comments name the header of the innermost loop that each block belongs to.
            if match := re.match(r"(?:\.LBB\d+_|; %bb\.)(\d+):", line):
                block, header = match[1], ""
            if match := re.search(r"in Loop: Header=BB\d+_(\d+)", line):
                header = match[1]
            elif "Loop Header" in line:
                header = block
            statement = line.partition(";")[0].strip()
            if statement.endswith(":"):
                self.labels[statement[:-1]] = len(self.lines)
            elif statement and not statement.startswith("."):
                self.lines.append(statement)
                if header:
                    loops[header].append(statement)
        self.loops = list(loops.values())
        # The kernel descriptor says how the card sets up a wave.
        self.descriptor = {
            name: int(value) for name, value in re.findall(r"\.amdhsa_(\w+) (\d+)", declarations)
        }
        metadata = declarations.partition(".amdgpu_metadata")[2].partition("\n...")[0]
        self.metadata: dict[str, Any] = yaml.load(metadata, yaml.CSafeLoader)["amdhsa.kernels"][0]
