"""A site's peak memory on 2,000 and on 20,000 photos of 3 megapixels.

    python benchmarks/photo_memory.py [--model hf:facebook/dinov2-small]

The default model is an untrained ViT of one thin layer, with dinov2-small's input size and count of
features. A backbone's own memory does not depend on the photos, and this one takes no time.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from pretrained import FEDMIX

DISTINCT = 40


def thin_model(folder):
    from transformers import ViTConfig, ViTImageProcessor, ViTModel

    config = ViTConfig(hidden_size=384, num_hidden_layers=1, intermediate_size=8, patch_size=56)
    ViTModel(config).save_pretrained(folder)
    ViTImageProcessor().save_pretrained(folder)
    return f"hf:{folder}"


def write_photos(folder, count):
    """Most are links to a few files, which spares the disk and nothing else."""
    rng = np.random.default_rng(0)
    for number in range(count):
        (file := folder / str(number % 2) / f"{number}.jpg").parent.mkdir(
            parents=True, exist_ok=True
        )
        if number < DISTINCT:
            blocks = rng.integers(256, size=(15, 20, 3), dtype=np.uint8)
            Image.fromarray(blocks).resize((2000, 1500)).save(file)
        else:
            file.hardlink_to(file.with_stem(str(number % DISTINCT)))
    return folder


def peak_of_a_site(photos, model, folder):
    homes = {"XDG_STATE_HOME": str(folder / "state"), "XDG_CACHE_HOME": str(folder / "cache")}
    quiet = {"env": os.environ | homes, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    settings = ["data.source=sites", "partition.clients=1", "rounds=2", f"model.name={model}"]
    options = ["--listen", "127.0.0.1:0", "--out", folder / "run", "--secrets", folder / "keys"]
    server = subprocess.Popen(
        [*FEDMIX, "server", *options, *(f"--set={s}" for s in settings)], **quiet
    )
    while not (invite := folder / "keys/invite.json").exists() and server.poll() is None:
        time.sleep(0.1)
    site = subprocess.Popen(
        [*FEDMIX, "client", "--invite", invite, "--data", photos, "--min-sites", "1"], **quiet
    )
    _, status, usage = os.wait4(site.pid, 0)
    if status or server.wait():
        server.terminate()
        raise SystemExit("The run failed.")
    return usage.ru_maxrss * 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        model = args.model or thin_model(Path(name) / "model")
        for count in (2000, 20_000):
            folder = Path(name) / str(count)
            peak = peak_of_a_site(write_photos(folder / "photos", count), model, folder)
            print(f"{count:,} photos: {peak / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
