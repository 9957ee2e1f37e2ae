"""Work that other libraries repeat in thousands of tests, and whose result nothing reads.

None of these touches mmgpuaug or stock's pipelines. They hold in pytest's process and its forks,
so the tests that start a new interpreter still see each library as it is.
"""

import ast
import dataclasses
import itertools
import time
from types import SimpleNamespace

import torch


def seed_without_a_stack():
    """Each `manual_seed` formats the stack for every kind of card, in case it fails there later.

    A new worker seeds twice, and reads all of pytest's source files to do so.
    """
    for name in ('cuda', 'xpu', 'mtia'):
        getattr(torch, name).traceback = SimpleNamespace(format_stack=list)


def leave_configs_unformatted():
    """A Runner has yapf lay out its config three times. What is not Python must still fail."""
    from mmengine.config import config

    def only_parsed(text, **_):
        ast.parse(text)
        return text + '\n', False

    config.FormatCode = only_parsed


def give_each_runner_its_own_second():
    """A Runner finds its logger, hub and scope by the config's name and the second of its start.

    Two commands that tests run within one second would share them, unless the tests waited.
    """
    from mmengine.runner import runner

    seconds = itertools.count(int(time.time()))
    runner.time = SimpleNamespace(**{**vars(time), 'time': seconds.__next__})


def forget_earlier_runners():
    """mmengine keeps each Runner's scope, hub, visualizer and open log for good.

    It copies all those scopes whenever a step is built, and every fork pays for the rest.
    """
    from mmengine.utils import ManagerMixin

    kinds = ManagerMixin.__subclasses__()
    for kind in kinds:
        kinds += kind.__subclasses__()
        while len(kind._instance_dict) > 1:  # the last is the current one
            _, earlier = kind._instance_dict.popitem(last=False)
            for handler in getattr(earlier, 'handlers', ()):
                handler.close()


def interpret_quickly():
    """Most of the time in Triton's interpreter goes on things that change no value."""
    from triton.runtime import interpreter

    # It does each integer operation again in 64 bits, for an assertion that only `debug` turns on.
    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches the language for each call of a helper, though that holds until the launch ends.
    launch, patch, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch_afresh, patch_once

    # It builds a table of all types to look up one.
    numpy_type, known = interpreter._get_np_dtype, {}

    def remembered(dtype):
        if dtype.name not in known:
            known[dtype.name] = numpy_type(dtype)
        return known[dtype.name]

    interpreter._get_np_dtype = remembered
