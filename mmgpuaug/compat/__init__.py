"""Upstream's private names and faults: ``pytorch`` for every room, ``openmmlab`` for the upper."""
