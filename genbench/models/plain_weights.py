"""A checkpoint's weights as the plain model names and holds them."""

from pathlib import Path

from genbench.spec.model import ModelSource


def weights_folder(source: ModelSource) -> Path:
    """What from_pretrained takes. The config comes from `load_config`."""
    return Path(source.folder or "")


def weight_files(source: ModelSource) -> list[Path]:
    return [weights_folder(source) / file.name for file in source.weights]
