"""The same as `python -m mmgpuaug train`; it takes the flags of mmpretrain's train.py."""

import sys

from mmgpuaug.cli import main

if __name__ == '__main__':
    sys.exit(main(['train', *sys.argv[1:]]))
