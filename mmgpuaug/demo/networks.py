"""The demo's networks."""

from ..cropnet.first import IGNORE, DemoBackbone, DemoSegmentor, DemoUNet

__all__ = ['IGNORE', 'DemoBackbone', 'DemoSegmentor', 'DemoUNet']
