"""From a request to a job: checks it, gets its pictures, and renders and tokenizes its prompt."""

import hashlib
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import msgspec

from chiasm.core.errors import ChiasmError, Code, invalid
from chiasm.core.generation import Image, ImageLimits, Sampling
from chiasm.core.limits import MAX_CHOICES
from chiasm_gateway.backend.llm_client import ContextLimit, LlmClient
from chiasm_gateway.generation.job import Job
from chiasm_gateway.generation.model import ServedModel
from chiasm_gateway.generation.request import Decoding, Request, Tenant
from chiasm_gateway.media.sizing import ImagePart, inapplicable, resolve
from chiasm_gateway.media.sources import ImageFiles, SourcePolicy
from chiasm_gateway.memory import Account, Memory
from chiasm_gateway.prompting import syntax
from chiasm_gateway.prompting.control_tokens import check_unicode
from chiasm_gateway.prompting.conversation import Conversation
from chiasm_gateway.prompting.grammars import build_grammar, callable_functions
from chiasm_gateway.prompting.prompt import TOKENIZING_BYTES_PER_BYTE, Prompt, utf8_length
from chiasm_gateway.prompting.rendering import RenderedPrompt, check_length

# Text up to this size is tokenized by the thread that parsed it, in the same workspace.
_SHORT_TEXT_BYTES = 32 << 10
_BASE_WORKSPACE_BYTES = _SHORT_TEXT_BYTES * TOKENIZING_BYTES_PER_BYTE
# A Python int and its place in a list, and its copy in the message to the LLM service.
_BYTES_PER_ID = 48


@dataclass
class _Draft:
    """A job whose prompts are still text. It holds nothing else of the request's body."""

    job: Job
    prompts: Sequence[RenderedPrompt | str | list[int]]
    files: ImageFiles
    image_limits: list[ImageLimits]
    # How many of each prompt's last tokens to keep.
    keep_tokens: int | None
    add_special_tokens: bool

    def texts(self) -> list[str]:
        texts = (p.text if isinstance(p, RenderedPrompt) else p for p in self.prompts)
        return [text for text in texts if isinstance(text, str)]


class Preparer:
    """Prepares requests in threads, within the gateway's memory."""

    def __init__(
        self, model: ServedModel, llm: LlmClient, sources: SourcePolicy, memory: Memory
    ) -> None:
        self._model = model
        self._llm = llm
        self._sources = sources
        self._memory = memory

    async def prepare(
        self,
        parse: Callable[[], Request],
        parsing_bytes: int,
        tenant: Tenant,
        account: Account,
        *,
        must_fit: bool = True,
    ) -> Job:
        """`parse` runs in a thread, and needs `parsing_bytes` of memory at its peak.

        Most requests take one hop to a thread. Downloads or a long text add a second.
        """
        limit = self._llm.context_limit(self._model.spec.decoder.max_positions)

        def begin() -> Job | tuple[_Draft, int]:
            draft = self._draft(parse(), tenant, limit, account)
            if must_fit and draft.keep_tokens is None:
                for text in draft.texts():
                    self._model.encoder.refuse_if_too_long(text, *limit)
            sizes = [utf8_length(text) for text in draft.texts()]
            if not draft.files.urls and sum(sizes) <= _SHORT_TEXT_BYTES:
                return self._finish(draft, account)
            account.charge(4 * sum(sizes))  # Python may store four bytes for each character
            return draft, TOKENIZING_BYTES_PER_BYTE * max(sizes) + _BYTES_PER_ID * sum(sizes)

        try:
            begun = await self._memory.run(begin, _BASE_WORKSPACE_BYTES + parsing_bytes)
        except RecursionError:
            raise invalid("The request is nested too deeply.") from None
        if isinstance(begun, Job):
            return begun
        draft, workspace_bytes = begun
        await draft.files.download()
        return await self._memory.run(lambda: self._finish(draft, account), workspace_bytes)

    def _draft(
        self, request: Request, tenant: Tenant, limit: ContextLimit, account: Account
    ) -> _Draft:
        model, decoding = self._model, request.decoding
        name = model.name_for(request.model)
        unset = model.default_decoding.keys() - decoding.model_fields_set
        decoding = decoding.model_copy(update={key: model.default_decoding[key] for key in unset})
        job = self._job_of(request, decoding, name, tenant)
        prompts: Sequence[RenderedPrompt | str | list[int]]
        images: Sequence[ImagePart] = ()
        if isinstance(request.input, Conversation):
            job, rendered = self._with_conversation(job, request, request.input)
            prompts, images = [rendered], rendered.images
        else:
            job = replace(job, grammar=build_grammar(request.output_format))
            prompts = self._checked_raw(request.input, decoding.n)
        job = self._with_grammar_applied(job, decoding)
        shared_sizing = [*request.sizing, *model.default_sizing]
        limits = [resolve([*image.sizing, *shared_sizing], model.image_limits) for image in images]
        given = [*request.sizing, *(setting for image in images for setting in image.sizing)]
        unused = inapplicable(given, model.image_limits)
        job = replace(job, ignored_fields={**job.ignored_fields, **dict.fromkeys(unused)})
        keep_tokens = decoding.truncate_prompt_tokens
        if keep_tokens == 0:
            raise invalid(
                "truncate_prompt_tokens must be -1 or positive.", "truncate_prompt_tokens"
            )
        if keep_tokens == -1:
            keep_tokens = limit.tokens - (
                job.max_tokens if 0 < job.max_tokens < limit.tokens else 1
            )
        files = ImageFiles(self._sources, [image.source for image in images], account)
        account.charge(_BYTES_PER_ID * sum(len(p) for p in prompts if isinstance(p, list)))
        prompts = [replace(p, images=()) if isinstance(p, RenderedPrompt) else p for p in prompts]
        return _Draft(job, prompts, files, limits, keep_tokens, request.add_special_tokens)

    def _finish(self, draft: _Draft, account: Account) -> Job:
        encoder, prompts = self._model.encoder, []
        for source in draft.prompts:
            if isinstance(source, RenderedPrompt):
                pictures = list(map(Image, draft.files.data, draft.image_limits))
                prompt = encoder.encode(source, pictures)
            elif isinstance(source, str):
                prompt = Prompt(encoder.encode_raw(source, add_prefix=draft.add_special_tokens))
            else:
                prompt = Prompt(source)
            prompts.append(prompt.truncated(draft.keep_tokens) if draft.keep_tokens else prompt)
            # Each choice's message has its own copy of the ids and of the grammar.
            per_choice_bytes = 8 * len(prompts[-1].ids) + 2 * len(draft.job.grammar.source)
            account.charge(_BYTES_PER_ID * len(prompts[-1].ids) + draft.job.n * per_choice_bytes)
        return replace(draft.job, prompts=prompts)

    def _job_of(self, request: Request, decoding: Decoding, name: str, tenant: Tenant) -> Job:
        """The job without its prompts, its grammar and its thinking."""
        max_tokens = decoding.max_tokens or request.default_max_tokens
        if max_tokens and decoding.min_tokens > max_tokens:
            raise invalid(f"min_tokens exceeds max_tokens, which is {max_tokens}.", "min_tokens")
        self._check_ids("logit_bias", decoding.logit_bias)
        self._check_ids("stop_token_ids", decoding.stop_token_ids)
        sampling = Sampling(
            # Fixed here, so that another replica can resume with the same random numbers.
            seed=secrets.randbits(64) if decoding.seed is None else decoding.seed % 2**64,
            temperature=decoding.temperature,
            top_k=min(max(0, decoding.top_k), 2**31),
            top_p=decoding.top_p,
            min_p=decoding.min_p,
            top_logprobs=request.top_logprobs,
            presence_penalty=decoding.presence_penalty,
            frequency_penalty=decoding.frequency_penalty,
            repetition_penalty=decoding.repetition_penalty,
            logit_bias=decoding.logit_bias,
            min_tokens=decoding.min_tokens,
            banned_sequences=self._model.encoder.spellings(decoding.bad_words),
        )
        ignored = dict(request.unknown_fields)
        budget = decoding.thinking_token_budget
        can_think = self._model.reasoning and isinstance(request.input, Conversation)
        if budget not in (None, -1) and not can_think:
            ignored["thinking_token_budget"] = None
        return Job(
            prompts=[],
            model=name,
            n=decoding.n,
            sampling=sampling,
            max_tokens=max_tokens,
            stop=[stop for stop in decoding.stop if stop],
            keep_stop=decoding.include_stop_str_in_output,
            thinking_budget=None if budget == -1 else budget,
            tenant=tenant,
            priority=decoding.priority,
            cache_salt=_salt(tenant.cache_scope, decoding.cache_salt),
            ignored_fields=ignored,
        )

    def _with_conversation(
        self, job: Job, request: Request, conversation: Conversation
    ) -> tuple[Job, RenderedPrompt]:
        model = self._model
        images = sum(isinstance(p, ImagePart) for m in conversation.messages for p in m.parts)
        if images > model.max_images:
            message = f"The request has {images} images; the limit is {model.max_images}."
            raise ChiasmError(Code.REQUEST_TOO_LARGE, message, "messages")
        functions = callable_functions(conversation)
        rendered = model.renderer.render(conversation)
        thinking = rendered.thinking if model.reasoning else "none"
        budget = 0 if conversation.reasoning_effort == "none" else job.thinking_budget
        if thinking == "open" and budget == 0:  # a template that cannot turn its thinking off
            closed = f"{rendered.text}\n{syntax.THINK_CLOSE}{syntax.AFTER_THINKING}"
            rendered, thinking = replace(rendered, text=closed), "none"
        is_bound = bool(request.output_format or functions)
        if thinking == "optional" and is_bound and model.reasoning:
            thinking = "optional" if model.reasoning.model_opens_it else "none"
        grammar = build_grammar(
            request.output_format,
            functions,
            conversation.tool_choice,
            model.renderer.template.tool_syntax if functions else None,
            thinking,
        )
        unread = model.renderer.unread_settings(conversation)
        job = replace(
            job,
            grammar=grammar,
            thinking=thinking,
            thinking_budget=budget,
            drop_space=model.tokenizer.adds_space
            and conversation.ending != "continue"
            and not is_bound,
            ignored_fields={**job.ignored_fields, **dict.fromkeys(unread)},
        )
        return job, rendered

    def _with_grammar_applied(self, job: Job, decoding: Decoding) -> Job:
        """Sets what depends on whether the answer has a grammar."""
        tokenizer, grammar = self._model.tokenizer, job.grammar.source
        # A grammar can come to a point where only the end is allowed.
        end_ids = [] if decoding.ignore_eos and not grammar else self._model.end_ids
        # A grammar takes grounding tags for text, and its answer would be broken without them.
        hidden = frozenset(tokenizer.controls.values()) if grammar else tokenizer.special_ids
        return replace(
            job,
            sampling=msgspec.structs.replace(job.sampling, grammar=grammar),
            stop_token_ids=[*decoding.stop_token_ids, *end_ids],
            hidden_ids=hidden if decoding.skip_special_tokens else frozenset(),
        )

    def _checked_raw(self, prompts: Sequence[str | list[int]], n: int) -> Sequence[str | list[int]]:
        if len(prompts) * n > MAX_CHOICES:
            raise invalid(f"n times the number of prompts is limited to {MAX_CHOICES}.", "prompt")
        self._check_ids("prompt", (i for ids in prompts if isinstance(ids, list) for i in ids))
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        check_length(texts, "prompt")
        for text in texts:
            check_unicode(text, "prompt")
        return prompts

    def _check_ids(self, field: str, ids: Iterable[int]) -> None:
        vocab = self._model.spec.decoder.vocab
        if not all(0 <= token < vocab for token in ids):
            raise invalid(f"{field} holds an id outside the vocabulary, 0..{vocab - 1}.", field)


def _salt(scope: str, salt: str) -> str:
    """No salt that a client chooses can equal that of another tenant's scope."""
    if not (scope or salt):
        return ""
    return hashlib.sha256(ascii((scope, salt)).encode()).hexdigest()[:32]
