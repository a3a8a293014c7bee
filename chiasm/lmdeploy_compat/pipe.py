"""The pipeline's public methods."""

import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Self, overload

from tqdm import tqdm

from chiasm.client.bulk import in_flight_for
from chiasm.client.gateway import Gateway, Json
from chiasm.core.errors import HTTP_STATUS, ChiasmError, Code, FatalError
from chiasm.lmdeploy_compat import engine
from chiasm.lmdeploy_compat.answers import Response, Streamed, Whole, joined
from chiasm.lmdeploy_compat.background import responses
from chiasm.lmdeploy_compat.features import VisionEncoder
from chiasm.lmdeploy_compat.prompts import GenerationConfig, Prompt, body_of, is_single, messages_of
from chiasm.lmdeploy_compat.scores import Scored, is_token_ids, mean_loss, scoring_body
from chiasm.runtime.launcher import PrivateDeployment

log = logging.getLogger(__name__)

_REQUEST_KEYWORDS = (
    "chat_template_kwargs",
    "mm_processor_kwargs",
    "repetition_detection",
    "thinking_token_budget",
)

Configs = GenerationConfig | Sequence[GenerationConfig] | None


@dataclass
class Session:
    """A conversation. `history` has (prompt, answer) for each turn that did not fail."""

    history: list[tuple[Prompt, str]] = field(default_factory=list)
    response: Response | None = None

    def close(self) -> None:
        self.history.clear()


class Pipeline:
    """A model, served by child processes, with LMDeploy's methods for asking it.

    The processes run until `close`, or until the pipeline is collected or the program ends.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        backend_config: engine.TurbomindEngineConfig | engine.PytorchEngineConfig | None = None,
        chat_template_config: engine.ChatTemplateConfig | None = None,
        log_level: str = "WARNING",
        *,
        vision_config: engine.VisionConfig | None = None,
        model_name: str | None = None,
        **options: Any,
    ) -> None:
        """`options` are those of `chiasm serve`, as in `device="cpu"`."""
        if isinstance(backend_config, str):
            raise TypeError("Give model_name by keyword: the second argument is backend_config.")
        fields = vars(backend_config) if backend_config else {}
        options = {"log_level": log_level} | fields | options
        self._template = chat_template_config or engine.ChatTemplateConfig()
        engine.check_template(self._template)
        # In 0.5.3, each of these can name the chat template.
        names = (self._template.model_name, model_name, options.pop("model_name", None))
        settings = engine.settings_of(
            os.fspath(model_path), options, next(filter(None, names), None)
        )
        logging.getLogger("chiasm").setLevel(settings.common.log_level.upper())
        self._adapters = list(settings.common.adapters())
        self._timeout_s = settings.common.request_timeout
        self._in_flight = in_flight_for(settings.batch_size)
        try:
            self._services = PrivateDeployment(settings).__enter__()
        except FatalError as error:
            raise RuntimeError(str(error)) from None
        self._stop = weakref.finalize(self, _stop, self._services, os.getpid())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the services, which frees their GPUs."""
        self._stop()

    @property
    def vl_encoder(self) -> VisionEncoder:
        return VisionEncoder(self._services.encoders, self._timeout_s, self._check_alive)

    @overload
    def infer(
        self, prompts: Prompt, gen_config: Configs = ..., *, use_tqdm: bool = ..., **others: Any
    ) -> Response: ...

    @overload
    def infer(
        self,
        prompts: Iterable[Prompt],
        gen_config: Configs = ...,
        *,
        use_tqdm: bool = ...,
        **others: Any,
    ) -> list[Response]: ...

    def infer(
        self, prompts: Any, gen_config: Configs = None, *, use_tqdm: bool = False, **others: Any
    ) -> Response | list[Response]:
        """A `Response` for one prompt, or a list in the order of the prompts."""
        listed = _listed(prompts)
        with contextlib.closing(self._start(Whole, listed, gen_config, others)) as arrivals:
            shown = tqdm(arrivals, total=len(listed)) if use_tqdm else arrivals
            answers = sorted(shown, key=lambda response: response.index)
        if failed := [answer for answer in answers if answer.error_code]:
            first = failed[0]
            log.warning(
                "%d of %d prompt(s) failed. At index %d: %s",
                *(len(failed), len(answers), first.index, first.error_message),
            )
        return answers[0] if is_single(prompts) else answers

    __call__ = batch_infer = infer

    def stream_infer(
        self,
        prompts: Prompt | Iterable[Prompt],
        gen_config: Configs = None,
        *,
        stream_response: bool = True,
        **others: Any,
    ) -> Generator[Response]:
        """Parts of all answers as they come, told apart by `index`; or else whole answers."""
        kind = Streamed if stream_response else Whole
        return self._start(kind, _listed(prompts), gen_config, others)

    @overload
    def chat(
        self,
        prompt: Prompt,
        session: Session | None = ...,
        gen_config: GenerationConfig | None = ...,
        stream_response: Literal[False] = ...,
        **others: Any,
    ) -> Session: ...

    @overload
    def chat(
        self,
        prompt: Prompt,
        session: Session | None = ...,
        gen_config: GenerationConfig | None = ...,
        *,
        stream_response: Literal[True],
        **others: Any,
    ) -> Generator[Response]: ...

    def chat(
        self,
        prompt: Prompt,
        session: Session | None = None,
        gen_config: GenerationConfig | None = None,
        stream_response: bool = False,
        **others: Any,
    ) -> Session | Generator[Response]:
        """One more turn. The session has its answer on return, or when the stream has ended."""
        session = session or Session()
        messages = []
        for asked, answer in session.history:
            messages += [*messages_of(asked), {"role": "assistant", "content": answer}]
        try:
            messages += messages_of(prompt)
        except ChiasmError as error:
            raise TypeError(error.message) from None
        arrivals = self.stream_infer(
            messages, gen_config, stream_response=stream_response, **others
        )
        turn = _recording(arrivals, session, prompt)
        if stream_response:
            return turn
        list(turn)
        return session

    def session(self) -> Session:
        return Session()

    def get_ppl(self, input_ids: Any, *, adapter_name: str | None = None) -> list[float]:
        """Each input's mean negative log-likelihood, in nats: the logarithm of its perplexity.

        An input is a list of token ids, a string, or a prompt with pictures or messages.
        """
        self._check_alive()
        inputs = [input_ids] if is_token_ids(input_ids) else _listed(input_ids)
        model, system = self._model_field(adapter_name), self._template.meta_instruction

        def body(given: Any) -> Json:
            return scoring_body(given, system) | model

        arrivals = self._send(Scored, [partial(body, given) for given in inputs])
        with contextlib.closing(arrivals):
            scored = sorted(arrivals, key=lambda response: response.index)
        for response in scored:
            if response.error_code:
                is_ours = HTTP_STATUS[Code(response.error_code)] >= 500
                message = f"Input {response.index} cannot be scored. {response.error_message}"
                raise (RuntimeError if is_ours else ValueError)(message)
        return [mean_loss(response) for response in scored]

    def _model_field(self, adapter_name: str | None) -> Json:
        if adapter_name and adapter_name not in self._adapters:
            loaded = ", ".join(self._adapters) or "none"
            raise ValueError(f"adapter_name is {adapter_name!r}, but the adapters are: {loaded}.")
        return {"model": adapter_name} if adapter_name else {}

    def _start(
        self, kind: type[Whole], prompts: list[Any], given: Configs, others: dict[str, Any]
    ) -> Generator[Response]:
        self._check_alive()
        fields = _request_fields(others) | self._model_field(others.pop("adapter_name", None))
        configs = _configs(given, len(prompts), others)
        bodies = [partial(self._body, *pair, fields) for pair in zip(prompts, configs, strict=True)]
        return self._send(kind, bodies)

    def _send(self, kind: type[Whole], bodies: Sequence[Callable[[], Json]]) -> Generator[Response]:
        gateway = Gateway(self._services.url, self._timeout_s, None, self._services.check_alive)
        return responses(gateway, self._in_flight, kind, bodies)

    def _body(self, prompt: Prompt, config: GenerationConfig, fields: Json) -> Json:
        """Bound to the pipeline, so that an open stream keeps it from being collected."""
        return body_of(prompt, config, self._template) | fields

    def _check_alive(self) -> None:
        try:
            self._services.check_alive()
        except FatalError as error:
            raise RuntimeError(str(error)) from None


pipeline = Pipeline


def _stop(services: PrivateDeployment, owner: int) -> None:
    if os.getpid() == owner:  # a forked child that exits must leave them to its parent
        services.stop()


def _listed(prompts: Any) -> list[Any]:
    if isinstance(prompts, dict):
        raise TypeError("Messages come in a list, even if there is only one.")
    return [prompts] if is_single(prompts) else list(prompts)


def _request_fields(others: dict[str, Any]) -> Json:
    """Takes the keywords that are fields of a chat completion out of `others`."""
    fields = {name: others.pop(name) for name in _REQUEST_KEYWORDS if name in others}
    if (thinking := others.pop("enable_thinking", None)) is not None:
        variables = fields.get("chat_template_kwargs") or {}
        fields["chat_template_kwargs"] = {"enable_thinking": thinking} | variables
    return fields


def _configs(given: Configs, count: int, others: dict[str, Any]) -> Sequence[GenerationConfig]:
    if not others.pop("do_preprocess", True):
        raise ValueError("do_preprocess=False is not supported. /v1/completions takes raw prompts.")
    # 0.5.3 takes sampling settings as keywords too, where there is no gen_config.
    if "request_output_len" in others:
        others["max_new_tokens"] = others.pop("request_output_len")
    if given is None:
        given = GenerationConfig(**others)
    elif others:
        raise TypeError(f"{min(others)!r} cannot be given beside gen_config.")
    if isinstance(given, GenerationConfig):
        return [given] * count
    if not isinstance(given, Sequence) or len(given) != count:
        raise ValueError(f"gen_config must be one chiasm.GenerationConfig, or a list of {count}.")
    return given


def _recording(
    arrivals: Generator[Response], session: Session, prompt: Prompt
) -> Generator[Response]:
    parts = []
    with contextlib.closing(arrivals):
        for part in arrivals:
            parts.append(part)
            yield part
    session.response = joined(parts)
    if not session.response.error_code:
        session.history.append((prompt, session.response.text))
