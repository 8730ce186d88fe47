"""Reading torch and safetensors files without running code."""

import io
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from lenet.errors import UserError, describe_error

LEGACY_MAGIC = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20"  # starts a file from before torch 1.6
# The constructors of values that training scripts save beside the weights.
SKIPPED_GLOBALS = [
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(
        f"{module}.{name}"
        for module in ("pathlib", "pathlib._local")
        for name in ("PosixPath", "WindowsPath")
    ),
    *("numpy.dtype", "numpy.ndarray", "argparse.Namespace"),
]


class SkippedValue:
    """Replaces each of SKIPPED_GLOBALS, so that their own code never sees the file."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def serialize_object(content: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def read_archive(path: Path) -> Any:
    """Verifies the CRCs of a torch file, which torch does not."""
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        header = file.read(10)
        if not header:
            raise UserError(f"{path} is empty. Train again, or copy it again.")
        if header[4:9] == b"\0\0\0\0{":  # the length of a JSON header, then the header
            return read_safetensors(path)
        if header == LEGACY_MAGIC:
            raise UserError(
                f"{path} is in the format of torch before 1.6, "
                "which cannot be read without running code from "
                "it. If you trust its source, convert it:",
                f"    torch.save(torch.load({str(path)!r}, map_location='cpu', weights_only=False), "
                "'converted.pth')",
            )
        if not header.startswith(b"PK"):
            raise UserError(f"{path} is not a PyTorch weights file, or its header is damaged.")
        if not is_intact_zip(file):
            raise UserError(f"{path} is damaged or truncated. Train again, or copy it again.")
        try:
            file.seek(0)
            with torch.serialization.safe_globals([(SkippedValue, name) for name in SKIPPED_GLOBALS]):
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # torch's own message advises loading unsafely
            if "GLOBAL" in str(error) or "TorchScript" in str(error):
                raise UserError(
                    f"{path} holds a whole module or other Python objects, and loading those could run code. "
                    "Save the weights alone: torch.save(net.state_dict(), path)."
                ) from error
            raise UserError(f"{path} is not a PyTorch weights file, or is damaged or truncated.") from error


def read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    import safetensors.torch

    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is a damaged safetensors file: {describe_error(error)}") from error


def is_intact_zip(file: io.BufferedReader) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            # No CRC covers the bit that marks an entry as a directory, and torch leaves such a tensor unread.
            return archive.testzip() is None and not any(
                entry.external_attr & 0x10 for entry in archive.infolist()
            )
    except Exception:
        return False
