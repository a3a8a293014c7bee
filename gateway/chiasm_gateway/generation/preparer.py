"""From a request to a job: checks it, gets its files, and renders and tokenizes its prompt."""

import asyncio
import contextlib
import hashlib
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from chiasm.core.errors import ChiasmError, Code, invalid, prompt_too_long
from chiasm.core.generation import RepetitionDetection, Sampling
from chiasm.core.limits import MAX_CHOICES, MAX_PREDICTION_TOKENS
from chiasm.core.media import Kind, Workers
from chiasm.core.media.limits import MAX_EXCERPTS
from chiasm.models.media import PlannedFile, Room
from chiasm_gateway.backend.llm_client import ContextLimit, LlmClient
from chiasm_gateway.generation.job import Job
from chiasm_gateway.generation.model import ServedModel
from chiasm_gateway.generation.request import Decoding, Request, Tenant
from chiasm_gateway.media.parts import MediaPart
from chiasm_gateway.media.planning import FilePlanner, FileSettings, rows_of
from chiasm_gateway.media.sizing import inapplicable
from chiasm_gateway.media.sources import MediaFiles, SourcePolicy
from chiasm_gateway.memory import Account, Memory, Result
from chiasm_gateway.prompting import syntax
from chiasm_gateway.prompting.control_tokens import SHORT_CHARACTERS, check_unicode
from chiasm_gateway.prompting.conversation import Conversation
from chiasm_gateway.prompting.grammars import build_grammar, callable_functions
from chiasm_gateway.prompting.prompt import (
    BYTES_PER_ID,
    BYTES_PER_SENT_ID,
    TOKENIZING_BYTES_PER_BYTE,
    Prompt,
    utf8_length,
)
from chiasm_gateway.prompting.rendering import RenderedPrompt, check_length

# Text up to this size is tokenized by the thread that parsed it, in the same workspace.
_SHORT_TEXT_BYTES = SHORT_CHARACTERS
_BASE_WORKSPACE_BYTES = _SHORT_TEXT_BYTES * TOKENIZING_BYTES_PER_BYTE
# A page's or a video patch's plan, spans and entries in the reply's usage.
_BYTES_PER_EXCERPT = 2048
# What a conversation's objects take at most, for each character of their repr().
_BYTES_PER_PRINTED_CHARACTER = 16


@dataclass
class _Draft:
    """A job whose prompts are still text. It holds none of the body's base64."""

    job: Job
    prompts: Sequence[RenderedPrompt | str | list[int]]
    files: MediaFiles
    settings: list[FileSettings]
    # How many of each prompt's last tokens to keep.
    keep_tokens: int | None
    add_special_tokens: bool
    # Kept while a file may be a document, whose pages the template must each be shown.
    conversation: Conversation | None = None
    # By the file's index.
    planned: dict[int, PlannedFile] = field(default_factory=dict)

    def texts(self) -> list[str]:
        texts = (p.text if isinstance(p, RenderedPrompt) else p for p in self.prompts)
        return [text for text in texts if isinstance(text, str)]

    def kinds(self) -> list[Kind]:
        return list(map(FileSettings.kind, self.settings, self.files.data))

    def has_only_pictures(self) -> bool:
        return all(kind == "picture" for kind in self.kinds())

    def planned_rows(self) -> int:
        return sum(map(rows_of, self.planned.values()))


class Preparer:
    """Prepares requests in threads, within the gateway's memory."""

    def __init__(
        self,
        model: ServedModel,
        llm: LlmClient,
        sources: SourcePolicy,
        memory: Memory,
        workers: Workers,
    ) -> None:
        self._model = model
        self._llm = llm
        self._sources = sources
        self._memory = memory
        self._planner = FilePlanner(model.spec.vision, workers)
        # Long texts take turns at the tokenizer. If all of them waited for that in threads, none
        # would be left for short ones.
        self._long_texts = asyncio.Semaphore(2)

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

        Most requests take one hop to a thread. Downloads, documents or a long text add more.
        """
        limit = self._llm.context_limit(self._model.spec.decoder.max_positions)

        def begin() -> Job | tuple[_Draft, int]:
            request = parse()
            draft = self._draft(request, tenant, limit, account)
            if must_fit and draft.keep_tokens is None:
                for text in draft.texts():
                    self._model.encoder.refuse_if_too_long(text, *limit)
            sizes = [utf8_length(text) for text in draft.texts()]
            if draft.files.urls or not draft.has_only_pictures():
                assert isinstance(request.input, Conversation)
                draft.conversation = request.input.without_files()
                account.charge(_BYTES_PER_PRINTED_CHARACTER * len(repr(draft.conversation)))
            elif sum(sizes) <= _SHORT_TEXT_BYTES:
                return self._finish(draft, account)
            account.charge(4 * sum(sizes))  # Python may store four bytes for each character
            return draft, TOKENIZING_BYTES_PER_BYTE * max(sizes) + BYTES_PER_ID * sum(sizes)

        try:
            begun = await self._memory.run(begin, _BASE_WORKSPACE_BYTES + parsing_bytes)
        except RecursionError:
            raise invalid("The request is nested too deeply.") from None
        if isinstance(begun, Job):
            return begun
        draft, workspace_bytes = begun
        await draft.files.download()
        if draft.has_only_pictures():
            return await self._tokenize(
                draft, lambda: self._finish(draft, account), workspace_bytes
            )
        bound = limit if must_fit and draft.keep_tokens is None else None
        return await self._finish_with_excerpts(draft, bound, workspace_bytes, account)

    async def _tokenize(
        self, draft: _Draft, work: Callable[[], Result], workspace_bytes: int
    ) -> Result:
        is_long = sum(map(len, draft.texts())) > SHORT_CHARACTERS
        async with self._long_texts if is_long else contextlib.nullcontext():
            return await self._memory.run(work, workspace_bytes)

    async def _finish_with_excerpts(
        self, draft: _Draft, limit: ContextLimit | None, workspace_bytes: int, account: Account
    ) -> Job:
        """Plans each document and video in the room that the rest of the prompt leaves it."""
        data, kinds = draft.files.data, draft.kinds()
        self._model.file_limits.check([kind == "video" for kind in kinds])
        others = [index for index, kind in enumerate(kinds) if kind != "picture"]

        def count_text_and_plan_pictures() -> int:
            for index in sorted(set(range(len(kinds))) - set(others)):
                draft.planned[index] = self._planner.plan(data[index], draft.settings[index])
            return len(self._model.encoder.encode_raw(draft.texts()[0], add_prefix=False))

        async def plan(index: int, used_tokens: int) -> PlannedFile:
            room = Room(limit.tokens - used_tokens, *limit) if limit else None
            return await self._planner.plan_apart(data[index], draft.settings[index], room)

        text_tokens = await self._tokenize(draft, count_text_and_plan_pictures, workspace_bytes)
        if limit and text_tokens + draft.planned_rows() >= limit.tokens:
            raise prompt_too_long(text_tokens, draft.planned_rows(), *limit)
        for index in others:
            draft.planned[index] = await plan(index, text_tokens + draft.planned_rows())
            account.charge(_BYTES_PER_EXCERPT * len(draft.planned[index].images))
            if sum(len(file.images) for file in draft.planned.values()) > MAX_EXCERPTS:
                message = f"The request has over {MAX_EXCERPTS} pictures, pages and video patches."
                raise ChiasmError(Code.REQUEST_TOO_LARGE, message, "messages")
        layouts = sum(len(slot.text) for file in draft.planned.values() for slot in file.slots)
        workspace_bytes += TOKENIZING_BYTES_PER_BYTE * layouts + BYTES_PER_ID * draft.planned_rows()
        job = await self._tokenize(draft, lambda: self._finish(draft, account), workspace_bytes)
        if limit and job.prompt_tokens >= limit.tokens:
            # The markers around pages and frames tipped it over. This raises, with what would fit.
            await plan(others[-1], job.prompt_tokens - rows_of(draft.planned[others[-1]]))
        return job

    def _draft(
        self, request: Request, tenant: Tenant, limit: ContextLimit, account: Account
    ) -> _Draft:
        model, decoding = self._model, request.decoding
        name = model.name_for(request.model)
        unset = model.default_decoding.keys() - decoding.model_fields_set
        decoding = decoding.model_copy(update={key: model.default_decoding[key] for key in unset})
        job = self._job_of(request, decoding, name, tenant)
        prompts: Sequence[RenderedPrompt | str | list[int]]
        parts: Sequence[MediaPart] = ()
        if isinstance(request.input, Conversation):
            job, rendered = self._with_conversation(job, request, request.input)
            prompts, parts = [replace(rendered, files=())], rendered.files
        else:
            job = replace(job, grammar=build_grammar(request.output_format))
            prompts = self._checked_raw(request.input, decoding.n)
        job = self._with_grammar_applied(job, decoding)
        if request.prediction:
            job = self._with_prediction(job, request.prediction, len(prompts), account)
        shared_sizing = [*request.sizing, *model.default_sizing]
        settings = [
            FileSettings.of(part, number, shared_sizing, model.image_limits)
            for number, part in enumerate(parts, 1)
        ]
        given = [*request.sizing, *(setting for part in parts for setting in part.sizing)]
        job = _ignoring(job, inapplicable(given, model.image_limits))
        keep_tokens = decoding.truncate_prompt_tokens
        if keep_tokens == 0:
            raise invalid(
                "truncate_prompt_tokens must be -1 or positive.", "truncate_prompt_tokens"
            )
        if keep_tokens == -1:
            keep_tokens = limit.tokens - (
                job.max_tokens if 0 < job.max_tokens < limit.tokens else 1
            )
        files = MediaFiles(self._sources, parts, account)
        id_lists = [p for p in (*prompts, job.sampling.allowed_token_ids) if isinstance(p, list)]
        account.charge(BYTES_PER_ID * sum(map(len, id_lists)))
        return _Draft(job, prompts, files, settings, keep_tokens, request.add_special_tokens)

    def _finish(self, draft: _Draft, account: Account) -> Job:
        job, encoder, prompts = draft.job, self._model.encoder, []
        files = []
        for index, settings in enumerate(draft.settings):
            planned = draft.planned.get(index)
            files.append(planned or self._planner.plan(draft.files.data[index], settings))
            job = _ignoring(job, settings.unused_fields(files[-1]))
        slots = [len(file.slots) for file in files]
        for source in draft.prompts:
            if isinstance(source, RenderedPrompt):
                if draft.conversation and sum(slots) > len(files):
                    source = self._rendered(draft.conversation, job.thinking_budget, slots)
                prompt = encoder.encode(source, files, draft.files.labels)
            elif isinstance(source, str):
                prompt = Prompt(encoder.encode_raw(source, add_prefix=draft.add_special_tokens))
            else:
                prompt = Prompt(source)
            prompts.append(prompt.truncated(draft.keep_tokens) if draft.keep_tokens else prompt)
            # Each choice's message has its own copy of the ids and of the grammar.
            ids = len(prompts[-1].ids) + len(job.sampling.allowed_token_ids)
            per_choice_bytes = BYTES_PER_SENT_ID * ids + 2 * len(job.grammar.source)
            account.charge(BYTES_PER_ID * len(prompts[-1].ids) + job.n * per_choice_bytes)
        return replace(job, prompts=prompts)

    def _job_of(self, request: Request, decoding: Decoding, name: str, tenant: Tenant) -> Job:
        """The job without its prompts, its grammar and its thinking."""
        prompt_only = decoding.max_tokens == 0
        max_tokens = 0 if prompt_only else decoding.max_tokens or request.default_max_tokens
        if (max_tokens or prompt_only) and decoding.min_tokens > max_tokens:
            raise invalid(f"min_tokens exceeds max_tokens, which is {max_tokens}.", "min_tokens")
        self._check_ids("logit_bias", decoding.logit_bias)
        self._check_ids("stop_token_ids", decoding.stop_token_ids)
        self._check_ids("allowed_token_ids", decoding.allowed_token_ids or ())
        self._check_ids("logprob_token_ids", request.logprob_token_ids)
        if request.logprob_token_ids and request.top_logprobs is None:
            message = "logprob_token_ids needs the log-probabilities to be asked for."
            raise invalid(message, "logprob_token_ids")
        repetition = decoding.repetition_detection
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
            allowed_token_ids=sorted(set(decoding.allowed_token_ids or ())),
            logprob_token_ids=list(dict.fromkeys(request.logprob_token_ids)),
            prompt_logprobs=request.prompt_logprobs,
        )
        ignored = dict(request.unknown_fields)
        budget = decoding.thinking_token_budget
        can_think = self._model.reasoning and isinstance(request.input, Conversation)
        if budget not in (None, -1) and not can_think:
            ignored["thinking_token_budget"] = None
        return Job(
            prompts=[],
            model=name,
            adapter=self._model.adapter_for(name),
            n=decoding.n,
            sampling=sampling,
            max_tokens=1 if prompt_only else max_tokens,
            prompt_only=prompt_only,
            repetition_detection=RepetitionDetection(
                repetition.max_pattern_size, repetition.min_pattern_size, repetition.min_count
            ),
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
        parts = [p for m in conversation.messages for p in m.parts if isinstance(p, MediaPart)]
        model.file_limits.check([part.selection.video for part in parts])
        functions = callable_functions(conversation)
        budget = 0 if conversation.reasoning_effort == "none" else job.thinking_budget
        rendered = self._rendered(conversation, budget)
        thinking = rendered.thinking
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

    def _rendered(
        self, conversation: Conversation, thinking_budget: int | None, slots: Sequence[int] = ()
    ) -> RenderedPrompt:
        rendered = self._model.renderer.render(conversation, slots)
        if not self._model.reasoning:
            return replace(rendered, thinking="none")
        if rendered.thinking == "open" and thinking_budget == 0:  # the template cannot turn it off
            closed = f"{rendered.text}\n{syntax.THINK_CLOSE}{syntax.AFTER_THINKING}"
            return replace(rendered, text=closed, thinking="none")
        return rendered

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

    def _with_prediction(
        self, job: Job, prediction: str | list[int], prompts: int, account: Account
    ) -> Job:
        if isinstance(prediction, str):
            check_unicode(prediction, "prediction")
        else:
            self._check_ids("prediction", prediction)
        if not self._llm.speculates():
            return _ignoring(job, ["prediction"])
        if isinstance(prediction, str):
            prediction = self._model.encoder.encode_prediction(prediction)
        ids = prediction[:MAX_PREDICTION_TOKENS]
        account.charge(len(ids) * (BYTES_PER_ID + prompts * job.n * BYTES_PER_SENT_ID))
        return replace(job, prediction_ids=ids)

    def _checked_raw(self, prompts: Sequence[str | list[int]], n: int) -> Sequence[str | list[int]]:
        if len(prompts) * n > MAX_CHOICES:
            raise invalid(f"n times the number of prompts is limited to {MAX_CHOICES}.", "prompt")
        self._check_ids("prompt", (i for ids in prompts if isinstance(ids, list) for i in ids))
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        check_length(texts, "prompt")
        for text in texts:
            check_unicode(text, "prompt")
        return prompts

    def _check_ids(self, name: str, ids: Iterable[int]) -> None:
        vocab = self._model.spec.decoder.vocab
        if not all(0 <= token < vocab for token in ids):
            raise invalid(f"{name} holds an id outside the vocabulary, 0..{vocab - 1}.", name)


def _ignoring(job: Job, fields: Iterable[str]) -> Job:
    added = dict.fromkeys(fields)
    return replace(job, ignored_fields={**job.ignored_fields, **added}) if added else job


def _salt(scope: str, salt: str) -> str:
    """No salt that a client chooses can equal that of another tenant's scope."""
    if not (scope or salt):
        return ""
    return hashlib.sha256(ascii((scope, salt)).encode()).hexdigest()[:32]
