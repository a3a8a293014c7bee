"""One module for each model family, which reads a checkpoint's configs into a `ModelSpec`."""

from collections.abc import Callable

from chiasm.models.checkpoint import Checkpoint
from chiasm.models.config import Config
from chiasm.models.families import decoders, idefics3, internvl, internvl_chat, phi3_vision, qwen_vl
from chiasm.models.spec import ModelSpec

# By the first entry of `architectures` in config.json.
FAMILIES: dict[str, Callable[[Checkpoint, Config], ModelSpec]] = {
    "Idefics3ForConditionalGeneration": idefics3.describe,
    "InternVLChatModel": internvl_chat.describe,
    "InternVLForConditionalGeneration": internvl.describe,
    "Phi3VForCausalLM": phi3_vision.describe,
    **qwen_vl.FAMILIES,
    **dict.fromkeys(decoders.MODEL_TYPES, decoders.describe),
}
