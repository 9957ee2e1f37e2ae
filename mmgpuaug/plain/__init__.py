"""Plain PyTorch: the loader with torch's arguments, and adapters for torchvision and timm."""

from .loader import DataLoader
from .opening import open_image

__all__ = ['DataLoader', 'open_image']
