"""Generates fundus-like images whose class shows only inside the small optic disc."""

from __future__ import annotations

from pathlib import Path

import cv2
import numpy as np

CLASSES = ('ring', 'spots', 'stripes')
WIDTH, HEIGHT = 1024, 768


def fundus(rng: np.random.Generator, label: int) -> tuple[np.ndarray, np.ndarray]:
    """A BGR image and the mask of its disc."""
    shade = rng.normal(1, 0.07, (6, 8, 1)) * rng.uniform((15, 55, 140), (45, 95, 200))
    image = cv2.resize(shade.clip(0, 255).astype(np.uint8), (WIDTH, HEIGHT), interpolation=2)
    radius = int(rng.integers(26, 36))
    x, y = int(WIDTH / 2 + rng.uniform(-250, 250)), int(HEIGHT / 2 + rng.uniform(-180, 180))
    for _ in range(10):  # vessels
        heading = rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.16, 40).cumsum()
        path = (x, y) + 14 * np.column_stack([np.cos(heading), np.sin(heading)]).cumsum(axis=0)
        cv2.polylines(image, [path.astype(np.int32)], False, (15, 30, 110), int(rng.integers(2, 6)))
    for spot in rng.uniform((200, 120), (WIDTH - 200, HEIGHT - 120), (6, 2)).astype(int).tolist():
        cv2.circle(image, spot, int(rng.integers(2, 7)), (110, 190, 235), -1)  # bright, but no disc

    # Each pattern darkens half of the disc, so its mean colour tells nothing.
    v, u = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    angle, step = rng.uniform(0, np.pi), np.pi / rng.uniform(3.6, 4.4)
    along, across = u * np.cos(angle) + v * np.sin(angle), v * np.cos(angle) - u * np.sin(angle)
    waves = (
        np.sin(step * np.hypot(u, v)),
        np.sin(step * along) * np.sin(step * across),
        np.sin(step * along),
    )
    disc = np.hypot(u, v) <= radius
    colour = (
        rng.uniform((120, 195, 235), (160, 225, 255)) * (1 - 0.22 * (waves[label] > 0))[..., None]
    )
    window = np.s_[y - radius : y + radius + 1, x - radius : x + radius + 1]
    image[window][disc] = colour[disc]
    mask, eye = np.zeros((2, HEIGHT, WIDTH), dtype=np.uint8)
    mask[window] = disc
    cv2.circle(eye, (WIDTH // 2, HEIGHT // 2), 440, (1,), -1)
    return cv2.bitwise_and(image, image, mask=eye), mask


def write_dataset(root: Path, counts: dict[str, int]) -> None:
    """``images/``, ``masks/``, and a list for each part of ``counts``."""
    rng = np.random.default_rng(0)
    for folder in ('images', 'masks'):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for part, count in counts.items():
        lines = []
        for number in range(count):
            name, label = f'{part}_{number:03}', number % len(CLASSES)
            image, mask = fundus(rng, label)
            (root / 'images' / f'{name}.jpg').write_bytes(cv2.imencode('.jpg', image)[1].tobytes())
            (root / 'masks' / f'{name}.png').write_bytes(cv2.imencode('.png', mask)[1].tobytes())
            lines.append(f'{name}.jpg {CLASSES[label]}\n')
        (root / f'{part}.txt').write_text(''.join(lines))
