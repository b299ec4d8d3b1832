"""`python -m kvferry`."""

import os
import sys
from pathlib import Path

# `-m` puts the working folder first, where a router.py or engine/ of the user's would shadow ours.
if sys.path[0] == os.getcwd() and Path.cwd() != Path(__file__).resolve().parent.parent:
    del sys.path[0]

from kvferry.cli import main
from kvferry.parent import follow_parent

follow_parent()
main()
