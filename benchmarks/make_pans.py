"""Make synthetic pans across one photograph, in folders named after Something-Something's classes.

python benchmarks/make_pans.py FOLDER

The photograph is Matplotlib's sample portrait of Grace Hopper, which is in the public domain.
"""

import sys
from pathlib import Path

import cv2
import numpy as np
from matplotlib import cbook

FRAMES, SIDE = 16, 256
# A camera that turns left moves its window to the left. Each is the window's step down and across.
DIRECTIONS = {"left": (0, -1), "right": (0, 1), "upwards": (-1, 0), "downwards": (1, 0)}


def main(folder):
    photograph = cv2.imread(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    room = np.array(photograph.shape[:2]) - SIDE
    for name, step in DIRECTIONS.items():
        pan = Path(folder, f"Turning the camera {name} while filming something", "pan")
        pan.mkdir(parents=True, exist_ok=True)
        for frame, along in enumerate(np.linspace(-0.5, 0.5, FRAMES)):
            top, left = (room / 2 + along * room.min() * np.array(step)).round().astype(int)
            cv2.imwrite(str(pan / f"{frame:02}.png"), photograph[top : top + SIDE, left : left + SIDE])


if __name__ == "__main__":
    main(*sys.argv[1:])
