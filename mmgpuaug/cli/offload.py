"""Write a config in the explicit form, and show which of its steps move to the device there."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ..engine.offload import offload_with_report
from ..errors import UsageError
from ..lazy.record import format_rows
from .common import CONFIG_ENDINGS, config_parser, load_config


def main(arguments: Sequence[str]) -> None:
    parser = config_parser('offload', __doc__)
    parser.add_argument('-o', '--out', type=Path, help='write the rewritten config to this file')
    args = parser.parse_args(arguments)
    cfg, rows = offload_with_report(load_config(args))
    print(format_rows(rows))
    if args.out is not None:
        if args.out.suffix not in CONFIG_ENDINGS:
            raise UsageError(f'--out {args.out} must end in .py, .yaml, .yml or .json.')
        if args.out.exists() and args.out.samefile(args.config):
            raise UsageError(
                f'--out {args.out} would replace the config itself. Name another file.'
            )
        args.out.parent.mkdir(parents=True, exist_ok=True)
        cfg.dump(args.out)
        print(f'\nWrote {args.out}')
