"""The same as `python -m mmgpuaug test`; it takes the flags of mmpretrain's test.py."""

import sys

from mmgpuaug.cli import main

if __name__ == '__main__':
    sys.exit(main(['test', *sys.argv[1:]]))
