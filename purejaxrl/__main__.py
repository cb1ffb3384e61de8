"""The entry point of `python -m purejaxrl`."""

import sys

from purejaxrl.cli import run_program

sys.exit(run_program())
