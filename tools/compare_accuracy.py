"""Trains the heavy recipe by both routes and compares the accuracies; see docs/parity.md."""

from mmgpuaug.bench.accuracy import main

if __name__ == '__main__':
    main()
