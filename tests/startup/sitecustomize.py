"""Each interpreter that a test starts reads this first.

A third of such a process's time would go on searching its imports for garbage: while they load,
for each dataset that mmengine builds, and at the end. So what outlives an import is set aside.
"""

import gc
import sys

modules = 0


def set_imports_aside(phase, collection):
    global modules
    if phase == 'stop' and collection['generation'] and len(sys.modules) > modules + 50:
        modules = len(sys.modules)
        gc.freeze()


gc.callbacks.append(set_imports_aside)
