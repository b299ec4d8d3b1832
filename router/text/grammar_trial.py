"""A program that compiles the grammar on its input, and prints what is wrong with it.

A small schema can overflow the compiler's stack or keep it busy for minutes. What compiles here,
within tighter limits than a worker has, will do neither to a worker.
"""

import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher

CPU_SECONDS = 2
STACK_BYTES = 2 << 20


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    threading.stack_size(STACK_BYTES)
    grammar = sys.stdin.buffer.read().decode()
    with ThreadPoolExecutor(1) as thread:
        failed, messages = thread.submit(LLMatcher.validate_grammar_with_warnings, grammar).result()
    if failed:
        sys.stdout.buffer.write(messages[0].encode())


if __name__ == "__main__":
    main()
