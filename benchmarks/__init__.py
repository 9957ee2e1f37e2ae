"""The benchmark suite, its peers and the accuracy comparison. They are not in the wheel."""
