"""The public data sets, from a download or a local copy."""

from pathlib import Path

from fedmix_common.data.corpus import Corpus
from fedmix_common.data.public.catalogue import IMAGE_SETS
from fedmix_common.data.public.digits import read_digits
from fedmix_common.data.public.images import read_images
from fedmix_common.data.public.shakespeare import read_shakespeare
from fedmix_common.experiment import Experiment


def read_public(experiment: Experiment, path: Path | None) -> Corpus:
    source = experiment.data.source
    if source == "digits":
        return read_digits()
    if source == "shakespeare":
        return read_shakespeare(path)
    return read_images(IMAGE_SETS[source], path, experiment)
