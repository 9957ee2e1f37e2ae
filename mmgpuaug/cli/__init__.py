"""``python -m mmgpuaug COMMAND``: a module per command, each with a ``main(arguments)``."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import UsageError, printable, suggest

COMMANDS = {
    'train': "train a config, with the flags of mmpretrain's train.py",
    'test': "test a checkpoint, with the flags of mmpretrain's test.py",
    'predict': 'classify files with a checkpoint, into a CSV',
    'demo': 'run the main job on generated images',
    'offload': 'write a config in the explicit form, which the stock Runner takes',
    'doctor': 'check a config against this machine before a long run',
    'verify': "check that the same seed gives stock's sample",
    'browse': 'draw what the model receives, step by step',
    'crop': 'fill the box cache of a model-driven crop',
    'cache': 'fill, show or clear the image cache in gpuaug.cache_dir',
    'bench': 'time stock against mmgpuaug on a config and its data',
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. A fault that the user can mend is one message, without a traceback."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ['--help']
    if command == '--version':
        print(__version__)
        return 0
    if command not in COMMANDS:
        asked = command in ('-h', '--help')
        lines = [f'  {name:8} {purpose}' for name, purpose in COMMANDS.items()]
        if not asked:
            lines.append(f'\nThere is no command {command!r}.{suggest(command, COMMANDS)}')
        print('usage: python -m mmgpuaug COMMAND [--help]\n', *lines, sep='\n')
        return 0 if asked else 2
    try:
        return importlib.import_module(f'{__name__}.{command}').main(rest) or 0
    except UsageError as error:
        print(f'error: {plain_message(error)}', file=sys.stderr)
        return 1


def plain_message(error: BaseException) -> str:
    """The message alone, without the traceback that a DataLoader puts before a worker's."""
    text = str(error).strip()
    if text.startswith('Caught '):
        text = text.rpartition(f'{type(error).__name__}: ')[2]
    return '\n'.join(map(printable, text.split('\n')))
