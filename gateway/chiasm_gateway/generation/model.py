"""What the gateway knows of the model that it serves."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from chiasm.core.errors import ChiasmError, Code, FatalError
from chiasm.models import describe
from chiasm.models.adapters import Adapter
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.tokenizer import load_tokenizer
from chiasm.options import GatewayOptions
from chiasm.options.gateway import listed
from chiasm_gateway.generation.request import Decoding
from chiasm_gateway.media.planning import FileLimits
from chiasm_gateway.media.sizing import (
    FRAME_SETTINGS,
    ImageSize,
    ProcessorOptions,
    inapplicable,
    resolve,
)
from chiasm_gateway.prompting.control_tokens import ControlTokens
from chiasm_gateway.prompting.prompt import PromptEncoder
from chiasm_gateway.prompting.rendering import Renderer
from chiasm_gateway.prompting.template import ChatTemplate
from chiasm_gateway.validation import Json, checked, without_nulls

log = logging.getLogger(__name__)

_FROM_CHECKPOINT = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class ReasoningParsing:
    """That thinking is parted from the answer."""

    # Whether a grammar lets the model open its thinking itself.
    model_opens_it: bool


class ServedModel:
    """A checkpoint's description, tokenizer, template and defaults, with the operator's changes."""

    def __init__(
        self, checkpoint: Checkpoint, options: GatewayOptions, adapters: Iterable[Adapter] = ()
    ) -> None:
        self.spec = spec = describe(checkpoint)
        self.model_type = str(checkpoint.json("config.json").get("model_type", ""))
        # Replies carry the first.
        self.names = [*filter(None, [options.model_name]), *listed(options.served_model_name)]
        self.names = list(dict.fromkeys(self.names)) or [checkpoint.name]
        # Each LoRA adapter's folder or hub id, by its name.
        self.adapters = {adapter.name: adapter.source for adapter in adapters}
        # An adapter with the model's first name takes the model's place, under all of its names.
        self._default_adapter = self.names[0] if self.names[0] in self.adapters else ""
        self.all_names = list(dict.fromkeys([*self.names, *self.adapters]))
        if clashes := self.adapters.keys() & self.names[1:]:
            raise FatalError(
                f"{min(clashes)} names both the model and an adapter. Rename one, with "
                "--served-model-name or --lora-modules."
            )
        self.tokenizer = load_tokenizer(checkpoint)
        template = ChatTemplate.of(checkpoint, spec, options.chat_template)
        for token in template.required_tokens + ([spec.placeholder] if spec.vision else []):
            if token not in self.tokenizer.controls:
                raise FatalError(
                    f"The tokenizer lacks the special token {token}, which the model or its chat "
                    "template needs."
                )
        self.end_ids = self._end_ids(checkpoint, template)
        self.default_decoding = _default_decoding(checkpoint)
        self.file_limits = FileLimits(options.max_files("image"), options.max_files("video"))
        # The size settings that the model honours.
        self.image_limits = spec.vision.tiler.limits if spec.vision else frozenset()
        if spec.vision and spec.vision.frame_sampler:
            self.image_limits |= FRAME_SETTINGS
        controls = ControlTokens(self.tokenizer)
        self.encoder = PromptEncoder(spec, self.tokenizer, controls, self.end_ids)
        try:
            self.renderer = Renderer(spec, template, controls, options.template_variables())
            self._read_sizing(options)
        except ChiasmError as error:
            raise FatalError(f"A server option is wrong. {error}") from None
        self.reasoning = None
        if (options.reasoning_parser or spec.reasoning_parser or "none") != "none":
            asked_for = options.reasoning_parser is not None
            self.reasoning = ReasoningParsing(asked_for or template.model_opens_thinking)

    def name_for(self, asked: str | None) -> str:
        """The model or adapter that a client means, in full or by its last path component."""
        names = self.all_names
        if asked is None or asked in names:
            return asked or names[0]
        for name in names:
            if asked == name.rstrip("/").rpartition("/")[2]:
                return name
        message = f"There is no model {asked!r:.200}. This server has: {', '.join(names)}."
        raise ChiasmError(Code.MODEL_NOT_FOUND, message, "model")

    def adapter_for(self, name: str) -> str:
        """The adapter that serves one of `all_names`. Empty for the base model."""
        return name if name in self.adapters else self._default_adapter

    def _end_ids(self, checkpoint: Checkpoint, template: ChatTemplate) -> list[int]:
        """No single source lists every token that ends a turn."""
        in_config = checkpoint.json("generation_config.json").get("eos_token_id")
        ids = set(in_config if isinstance(in_config, list) else [in_config])
        texts = (*self.spec.stop_tokens, template.tokens.get("eos_token", ""))
        ids |= {self.tokenizer.controls.get(text) for text in texts}
        return sorted(i for i in ids if i is not None and i < self.spec.decoder.vocab)

    def _read_sizing(self, options: GatewayOptions) -> None:
        processor = checked(ProcessorOptions, options.processor_options(), "mm_processor_kwargs")
        size = checked(
            ImageSize, {"min_pixels": options.min_pixels, "max_pixels": options.max_pixels}
        )
        settings = size.sizing("") + processor.sizing()
        self.default_sizing = [setting._replace(is_default=True) for setting in settings]
        resolve(self.default_sizing, self.image_limits)  # to fail now if they contradict
        unknown = list(processor.unknown_fields("mm_processor_kwargs."))
        for name in unknown + inapplicable(self.default_sizing, self.image_limits):
            log.warning("the server option %s does not apply to this model, and is ignored", name)


def _default_decoding(checkpoint: Checkpoint) -> Json:
    config = checkpoint.json("generation_config.json")
    defaults = {name: config.get(name) for name in _FROM_CHECKPOINT}
    defaults["max_tokens"] = config.get("max_new_tokens") or None
    for name in filter(config.get, ("presence_penalty", "frequency_penalty")):
        log.warning("%s in the generation config is ignored: send it with each request", name)
    if config.get("do_sample") is False:
        defaults["temperature"] = 0
    try:
        checked(Decoding, defaults)
    except ChiasmError as error:
        raise FatalError(
            f"The generation_config.json of {checkpoint.name} has a bad {error}"
        ) from None
    return without_nulls(defaults)
