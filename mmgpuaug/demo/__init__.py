"""The demo, and the small segmentation parts that it and configs/fundus use.

Importing this package registers them.
"""

from . import masks, networks  # noqa: F401
