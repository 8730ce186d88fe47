"""Pretrained backbones: built by timm, with weights from Hugging Face."""

import importlib.util
from typing import Any

from lenet.errors import UserError, describe_error
from lenet.logs import logger, show_logs


def create_backbone(name: str, size: int | None, pretrained: bool) -> Any:
    """Return the network without its last layer. Unless `pretrained`, this makes no connection."""
    if not importlib.util.find_spec("timm"):
        raise UserError("--model transfer needs an optional library. Run: pip install timm")
    import timm

    try:  # which also rejects the hf-hub: and local-dir: names that a weights file might hold
        config: Any = timm.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError:
        raise UserError(f"timm has no network {name}. timm.list_pretrained() gives the names.") from None
    options: dict[str, Any] = {"img_size": size} if size and config.fixed_input_size else {}
    if pretrained:
        options["pretrained_cfg_overlay"] = {"file": download_weights(name, config), "custom_load": False}
    return timm.create_model(name, pretrained=pretrained, num_classes=0, **options)


def get_data_config(backbone: Any) -> dict[str, Any]:
    """Return the preprocessing that `backbone` was trained with."""
    import timm

    return timm.data.resolve_data_config(backbone.pretrained_cfg)


def download_weights(name: str, config: Any) -> str:
    import huggingface_hub as hub

    repository = config.hf_hub_id
    if not repository:
        raise UserError(f"{name} has no pretrained weights on Hugging Face. See timm.list_pretrained().")
    filename = config.hf_hub_filename or "model.safetensors"
    if isinstance(path := hub.try_to_load_from_cache(repository, filename), str):
        return path
    try:
        metadata = hub.get_hf_file_metadata(hub.hf_hub_url(repository, filename), retry_on_errors=True)
        with show_logs():
            logger.info(
                f"Downloading {repository} once: {(metadata.size or 0) / 1e6:,.0f} MB, "
                f"licence {config.license}"
            )
        return hub.hf_hub_download(repository, filename)
    except hub.errors.GatedRepoError as error:
        raise UserError(
            f"{repository} is a gated repository. Accept its terms at https://huggingface.co/{repository}, "
            "and run `hf auth login`."
        ) from error
    except hub.errors.HfHubHTTPError as error:
        raise UserError(
            f"Hugging Face refused {repository} with HTTP {error.response.status_code}."
        ) from error
    except Exception as error:  # from its HTTP library, which changes between releases
        raise UserError(
            f"could not download {repository} from Hugging Face: {describe_error(error)}",
            "Connect to the internet for this one run, or copy ~/.cache/huggingface from another machine. "
            "--model deep --init pretrained needs no download.",
        ) from error
