import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent


def requirements(name):
    lines = (ROOT / 'requirements' / f'{name}.txt').read_text().splitlines()
    return [line for line in lines if line and not line.startswith('#')]


setup(
    name='mmgpuaug',
    version=re.search(r"__version__ = '(.+)'", (ROOT / 'mmgpuaug/__init__.py').read_text())[1],
    description="Runs OpenMMLab's crops, augmentation and mixing on the model's device",
    long_description=(ROOT / 'README.md').read_text(encoding='utf-8'),
    long_description_content_type='text/markdown',
    license='Apache-2.0',
    packages=find_packages(include=['mmgpuaug*']),
    package_data={'mmgpuaug': ['py.typed']},
    python_requires='>=3.10',
    install_requires=requirements('core') + requirements('openmmlab'),
    extras_require={name: requirements(name) for name in ('optional', 'tests', 'peers')},
)
