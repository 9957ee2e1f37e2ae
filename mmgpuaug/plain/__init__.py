"""Plain PyTorch: the loader with torch's arguments, and adapters for torchvision and timm."""

from .loader import DataLoader

__all__ = ['DataLoader']
