"""What `python -m mmgpuaug bench` measures. Compare a figure only with others of the same run."""
