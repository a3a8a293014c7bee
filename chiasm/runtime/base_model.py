"""Lets MODEL be a LoRA adapter, by finding the model that it was trained on."""

import json
import logging
from dataclasses import replace

from chiasm.core.errors import FatalError
from chiasm.models.checkpoint import AdapterGivenError, Checkpoint, download
from chiasm.options import CommonOptions, GatewayOptions
from chiasm.options.gateway import listed

log = logging.getLogger(__name__)


def open_base(
    model: str, common: CommonOptions, gateway: GatewayOptions
) -> tuple[Checkpoint, CommonOptions, GatewayOptions]:
    """The checkpoint to load, and options under which an adapter answers in its base's place."""
    try:
        return Checkpoint.open(model, common.revision), common, gateway
    except AdapterGivenError as error:
        adapter = error.files
    config = adapter.json("adapter_config.json")
    if not isinstance(base := config.get("base_model_name_or_path"), str) or not base:
        raise FatalError(f"{model} is a LoRA adapter that names no base model. {_remedy(model)}")
    log.info("%s is a LoRA adapter of %s", model, base)
    try:
        checkpoint = Checkpoint.open(base, config.get("revision"))
    except FatalError as error:
        message = f"{model} is a LoRA adapter, and its base cannot be opened: {error}"
        raise FatalError(f"{message} {_remedy(model)}") from None
    if adapter.in_hub_cache():
        download(model, ["adapter_model.*"], adapter.folder.name)
    name = gateway.model_name or next(iter(listed(gateway.served_model_name)), model)
    adapters = json.dumps([{"name": name, "path": str(adapter.folder)}, common.lora_modules or ""])
    common = replace(common, lora_modules=adapters, revision=None)
    return checkpoint, common, replace(gateway, model_name=name)


def _remedy(adapter: str) -> str:
    return f"Give the base as MODEL, with --lora-modules NAME={adapter}."
