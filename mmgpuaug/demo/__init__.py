"""The demo, and the parts that its configs name.

Importing this package registers them.
"""

from . import masks, networks  # noqa: F401
