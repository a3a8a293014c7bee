"""From a prompt's text and pictures to token ids, with a span for each run of feature rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from chiasm.core.errors import context_exceeded, invalid
from chiasm.core.generation import Image, Span
from chiasm.core.limits import MAX_PREDICTION_TOKENS
from chiasm.models import ModelSpec, TilePlan
from chiasm.models.media import PlannedFile
from chiasm.models.tokenizer import Tokenizer
from chiasm_gateway.media.parts import Label
from chiasm_gateway.prompting.control_tokens import ControlTokens
from chiasm_gateway.prompting.rendering import RenderedPrompt

# Tokenizing peaks at about 230 bytes of memory for each byte of text.
TOKENIZING_BYTES_PER_BYTE = 256
# Ordinary text has about 4 bytes to a token. Text with more than this for each token of the
# context is unlikely to fit, and is counted in small slices before it is tokenized whole.
_PLAUSIBLE_BYTES_PER_TOKEN = 8
_SLICE_CHARACTERS = 8192
PREDICTION_WORKSPACE_BYTES = 4 * _SLICE_CHARACTERS * TOKENIZING_BYTES_PER_BYTE
# A Python int and its place in a list, and an id in one choice's message to the LLM service.
BYTES_PER_ID, BYTES_PER_SENT_ID = 48, 8
# The most tokens that cutting the text in one place is taken to add.
_TOKENS_PER_CUT = 64
# A generation prompt is shorter than this, so the last message ends within it.
_TAIL_TOKENS = 64

# An image's index, a first feature row, and a count of rows.
_RowRange = tuple[int, int, int]


@dataclass(frozen=True)
class Prompt:
    """A prompt as the LLM service takes it."""

    ids: list[int]
    images: list[Image] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    # How each image is resized.
    plans: list[TilePlan] = field(default_factory=list)
    # The lengths after which later prompts are likely to differ from this one.
    cache_points: list[int] = field(default_factory=list)
    # The file that each image comes from. A document or a video gives several images.
    labels: list[Label] = field(default_factory=list)

    @property
    def image_tokens(self) -> int:
        return sum(span.length for span in self.spans)

    def truncated(self, most_tokens: int) -> "Prompt":
        """Its last tokens. A picture, page or video that does not fit whole is left out whole."""
        if (start := len(self.ids) - most_tokens) <= 0:
            return self
        dropped = max((s.image + 1 for s in self.spans if s.position < start), default=0)
        while 0 < dropped < len(self.images) and self._continues_video(dropped):
            dropped += 1
        start = max([start, *(s.position + s.length for s in self.spans if s.image < dropped)])
        if start == len(self.ids):
            message = "truncate_prompt_tokens leaves nothing, since a picture is never cut."
            raise invalid(message, "truncate_prompt_tokens")
        spans = [
            Span(s.image - dropped, s.row_start, s.position - start, s.length)
            for s in self.spans
            if s.image >= dropped
        ]
        points = [point - start for point in self.cache_points if point > start]
        kept = slice(dropped, None)
        ids = self.ids[start:]
        return Prompt(ids, self.images[kept], spans, self.plans[kept], points, self.labels[kept])

    def _continues_video(self, index: int) -> bool:
        excerpt = self.images[index].excerpt
        return bool(excerpt and excerpt.times_s) and self.labels[index] == self.labels[index - 1]


class PromptEncoder:
    """Tokenizes prompts. `end_ids` are the tokens that end a turn."""

    def __init__(
        self,
        spec: ModelSpec,
        tokenizer: Tokenizer,
        controls: ControlTokens,
        end_ids: Collection[int],
    ) -> None:
        self._spec = spec
        self._tokenizer = tokenizer
        self._controls = controls
        self._end_ids = frozenset(end_ids)

    def encode(
        self, rendered: RenderedPrompt, files: Sequence[PlannedFile], labels: Sequence[Label]
    ) -> Prompt:
        text, row_ranges = self._lay_out(rendered.text, files)
        of_video = [file.kind == "video" for file in files for _ in file.images]
        ids, spans = self._expand(self._controls.encode(text), row_ranges, of_video)
        return Prompt(
            ids,
            [image for file in files for image in file.images],
            spans,
            [plan for file in files for plan in file.plans],
            self._cache_points(ids, rendered),
            [label for file, label in zip(files, labels, strict=True) for _ in file.images],
        )

    def encode_raw(self, text: str, *, add_prefix: bool = True) -> list[int]:
        """For text without a template, in which the client writes the control tokens itself."""
        ids, prefix = self._controls.encode(text), self._tokenizer.prefix if add_prefix else []
        return ids if ids[: len(prefix)] == prefix else prefix + ids

    def encode_prediction(self, text: str) -> list[int]:
        """As much of the text as a prediction may hold. Slices of it take little memory."""
        ids: list[int] = []
        start = 0
        while start < len(text) and len(ids) < MAX_PREDICTION_TOKENS:
            stop = start + _SLICE_CHARACTERS
            # A token most often begins at a space.
            if stop < len(text) and (space := text.rfind(" ", stop - 256, stop)) > 0:
                stop = space
            ids += self._controls.encode(text[start:stop])
            start = stop
        return [token for token in ids[:MAX_PREDICTION_TOKENS] if token < self._spec.decoder.vocab]

    def refuse_if_too_long(self, text: str, limit: int, reason: str) -> None:
        """Finds out in little memory, and after about `limit` tokens, that a text cannot fit."""
        if utf8_length(text) <= max(_PLAUSIBLE_BYTES_PER_TOKEN * limit, _SLICE_CHARACTERS * 8):
            return
        tokens = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            ids = self._controls.encode(text[start : start + _SLICE_CHARACTERS])
            tokens += max(0, len(ids) - _TOKENS_PER_CUT)
            if tokens >= limit:
                raise context_exceeded(
                    limit,
                    f"The prompt has {len(text)} characters, and its first "
                    f"{min(len(text), start + _SLICE_CHARACTERS)} already make over {tokens} "
                    f"tokens. Shorten the text. {reason}",
                )

    def spellings(self, words: Sequence[str]) -> list[list[int]]:
        """Each word's ids at the start of a text, and after a space."""
        texts = {space + word.lstrip() for word in words if word.strip() for space in ("", " ")}
        texts |= {word for word in words if word.isspace()}
        return [ids for text in sorted(texts) if (ids := self._tokenizer.encode([text]))]

    def _cache_points(self, ids: list[int], rendered: RenderedPrompt) -> list[int]:
        """The end of the system turn, which others share, and of the last message.

        The next turn of a chat shares no more than that, since templates drop earlier thinking.
        """
        tail = range(len(ids) - 1, max(0, len(ids) - _TAIL_TOKENS), -1)
        searches = [range(len(ids)), tail] if rendered.has_system_turn else [tail]
        ends = (
            next((at + 1 for at in search if ids[at] in self._end_ids), 0) for search in searches
        )
        return sorted({end for end in ends if 0 < end < len(ids)})

    def _lay_out(self, text: str, files: Sequence[PlannedFile]) -> tuple[str, list[_RowRange]]:
        """Returns the text with one placeholder for each span, and each span's feature rows."""
        if not files:
            return text, []
        first, *following = text.split(self._spec.placeholder)
        if len(following) != (slots := sum(len(file.slots) for file in files)):
            raise invalid(
                f"The model's chat template placed {len(following)} of the {slots} images. "
                "Put images in user messages.",
                "messages",
            )
        pieces, row_ranges, texts_after, first_image = [first], [], iter(following), 0
        for file in files:
            for slot in file.slots:
                pieces[-1] = pieces[-1].removesuffix(slot.absorbs[0])
                pieces += [slot.text, next(texts_after).removeprefix(slot.absorbs[1])]
                row_ranges += [(first_image + n, start, rows) for n, start, rows in slot.spans]
            first_image += len(file.images)
        return "".join(pieces), row_ranges

    def _expand(
        self, short: list[int], ranges: list[_RowRange], of_video: list[bool]
    ) -> tuple[list[int], list[Span]]:
        """Repeats each placeholder once for each feature row of its span."""
        ids: list[int] = []
        spans, done = [], 0
        for image, row_start, length in ranges:
            at = short.index(self._tokenizer.controls[self._spec.placeholder], done)
            ids += short[done:at]
            spans.append(Span(image, row_start, len(ids), length))
            video_id = self._tokenizer.controls.get(self._spec.video_placeholder, short[at])
            ids += [video_id if of_video[image] else short[at]] * length
            done = at + 1
        return ids + short[done:], spans


def utf8_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))
