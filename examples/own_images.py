"""Train on a folder of images, with a subfolder for each class, split between skewed clients.

python examples/own_images.py [FOLDER]

Without a folder it writes scikit-learn's digits to samples/photos/ and uses those.
"""

import argparse
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits

import fedmix


def sample_photos() -> Path:
    root, digits = Path("samples/photos"), load_digits()
    for number, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        folder = root / str(digit)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 15).astype("uint8")).save(folder / f"{number}.png")
    return root


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", nargs="?", type=Path)
parser.add_argument("--rounds", type=int, default=20)
arguments = parser.parse_args()
photos = arguments.folder or sample_photos()

experiment = fedmix.Experiment(
    rounds=arguments.rounds,
    partition={"kind": "dirichlet", "alpha": 0.3, "clients": 10},
    train={"lr": 0.05},
)
# One worker is enough for a small set. Leave `workers` out to use every core or GPU.
result = fedmix.run(experiment, data=photos, out="runs/own-images", workers=1)
print(f"Accuracy {result.accuracy:.1%}. See {result.folder / 'report.html'}.")

for row in fedmix.predict(result.folder, photos)[:3]:
    print(f"{row.input}: {row.prediction} ({row.confidence:.0%})")
