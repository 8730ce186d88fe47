"""The metadata of a weights or ONNX file."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from lenet.errors import UserError
from lenet.files import ASSETS_DIRECTORY
from lenet.images.framing import Frame
from lenet.images.preprocessing import PARSERS, SCALINGS, Preprocessing
from lenet.logs import logger
from lenet.parsing import make_choice_parser
from lenet.serialization import migrations

FORMAT = 4


@dataclass(frozen=True)
class ModelMetadata:
    """The field names are keys in stored files."""

    classes: tuple[str, ...]
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    grey: bool = False  # every training image was grayscale
    trained_on: str = ""  # the training set's fingerprint
    run: str = ""  # the ID of the record of training images
    frame: Frame | None = None
    network: str = ""  # as --model names it
    parameters: int = 0
    components: str = ""  # of the training features, for out-of-distribution detection: float16 in base64
    min_similarity: float = 0.0  # to their subspace
    shared_scaling: bool = False  # as Transfer's attribute

    def to_record(self) -> dict[str, Any]:
        """Return plain values, which JSON can hold too."""
        return {"format": FORMAT, **asdict(self), "classes": list(self.classes)}

    @staticmethod
    def from_record(record: dict[str, Any], path: Path, run_id: str = "") -> "ModelMetadata":
        try:
            version = record.get("format", 1)
            if version > FORMAT:
                raise UserError(
                    f"{path} was saved by a later release (format {version}). Upgrade to read it."
                )
            record = migrations.migrate_metadata(record, run_id)
            values = {
                field.name: record[field.name] for field in fields(ModelMetadata) if field.name in record
            }
            parsers = PARSERS | {"channels": make_choice_parser(1, 3)}
            values["preprocessing"] = Preprocessing(
                **{key: parsers[key](value) for key, value in record["preprocessing"].items()}
            )
            values["classes"] = tuple(map(str, record["classes"]))
            values["frame"] = Frame(**record["frame"]) if record.get("frame") else None
            return ModelMetadata(**values)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} has damaged metadata. Train or export again.") from error


def assume_metadata(path: Path, preprocessing: Preprocessing, classes: tuple[str, ...] = ()) -> ModelMetadata:
    """Return metadata for another program's file. The scaling `mnist` implies MNIST's frame."""
    if preprocessing.scaling != SCALINGS["mnist"]:
        logger.info(
            f"{path} records no frame, so images are not framed or inverted: "
            "they must look like its training "
            "images. For MNIST weights, --scaling mnist frames drawings."
        )
        return ModelMetadata(classes, preprocessing)
    frame = Frame(**json.loads((ASSETS_DIRECTORY / "mnist_frame.json").read_bytes()))
    return ModelMetadata(classes, preprocessing, grey=True, frame=frame)


def build_scaling_error(path: Path) -> UserError:
    return UserError(
        f"{path} does not say how its images were scaled, and a guess would give wrong predictions.",
        "Add --scaling, as in its training script's Normalize: demo (0.5,0.5), unit (none), mnist, cifar10, "
        "imagenet, or means and then deviations, as in 0.49,0.48,0.45,0.2,0.2,0.2.",
    )
