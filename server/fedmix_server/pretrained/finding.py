"""Which backbone a run has: the one that it began with, the one it names, or the one that suits."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

from fedmix_common.data.backbone import Backbone, Takes
from fedmix_common.data.cache import cached_arrays, files_key
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment
from fedmix_common.pretrained import store
from fedmix_server.pretrained.hub import locate
from fedmix_server.storage.run_folder import RunFolder

log = logging.getLogger("fedmix")

DEFAULTS: dict[Takes, str] = {
    "images": "facebook/dinov2-small",
    "text": "sentence-transformers/all-MiniLM-L12-v2",
}
_WITHOUT_HUB = {
    "images": "train from nothing with --set model.name=cnn, mlp or torchvision:resnet18",
    "text": "leave the text out with data.ignore",
    None: "train from nothing with --set model.name=cnn, mlp, table or torchvision:resnet18",
}


class Backbones:
    """A model that the experiment names is fetched at once, so that a mistake shows early."""

    def __init__(self, experiment: Experiment, folder: RunFolder | None = None) -> None:
        self._experiment = experiment
        self._found = folder and (folder.backbone() or folder.head.backbone())
        if not self._found and experiment.model.is_pretrained:
            self._found = self._fetch(experiment.model.source, None)

    def __call__(self, takes: Takes | None) -> Backbone | None:
        if takes is None:
            if self._experiment.model.is_tuned:
                raise InputError(
                    "model.tune needs a pretrained model, and auto picks one only for photos and "
                    "text. Name one with model.name=hf:REPO, or leave model.tune out."
                )
            return None
        self._found = self._found or self._fetch(DEFAULTS[takes], takes)
        if self._found.takes != takes:
            raise InputError(
                f"{self._found.name} takes {self._found.takes}, but the data holds {takes}. "
                f"Try model.name=hf:{DEFAULTS[takes]}."
            )
        return self._found

    def _fetch(self, source: str, takes: Takes | None) -> Backbone:
        folder, revision = locate(source, _WITHOUT_HUB[takes])
        name = source.partition("@")[0] if revision else folder.name
        size = self._experiment.data.image_size

        def build(packed: Path) -> None:
            from fedmix_server.pretrained.packing import pack

            with TemporaryDirectory(dir=packed) as files:
                backbone = pack(folder, Path(files), name, size)
                store.keep_folder(Path(files), backbone.digest)
            (packed / "backbone.json").write_text(backbone.model_dump_json())

        key = f"packed/{size}/{files_key(sorted(filter(Path.is_file, folder.iterdir())))}"
        file = cached_arrays(key, build) / "backbone.json"
        if not store.is_kept(Backbone.model_validate_json(file.read_bytes()).digest):
            file.unlink()  # a cleaner has been at the cache
            cached_arrays(key, build)
        backbone = Backbone.model_validate_json(file.read_bytes())
        log.info(
            "The pretrained model is %s%s.", name, f", revision {revision}" if revision else ""
        )
        return backbone.model_copy(update={"revision": revision})
