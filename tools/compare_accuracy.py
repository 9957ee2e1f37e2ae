"""Trains the heavy recipe by both routes and compares the accuracies; see docs/parity.md."""

import sys
from pathlib import Path

if __name__ == '__main__':
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # benchmarks/ is not installed
    from benchmarks.accuracy import main

    main()
