"""`make gpu-report`: tests, `verify` and the benchmark on this machine, written as one page.

Only ``jobs`` and ``images`` import torch or mmgpuaug, and they run in child processes. So the page
is written even where the installation is broken or the driver hangs.
"""
