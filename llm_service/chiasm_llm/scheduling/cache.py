"""What each request keeps in the cache, and what later requests can reuse of it."""

from array import array
from bisect import insort
from dataclasses import dataclass, field

from chiasm_llm.scheduling.blocks import BlockPool
from chiasm_llm.scheduling.prefixes import Prefixes
from chiasm_llm.scheduling.sequence import SequenceState
from chiasm_llm.scheduling.step import Chunk, StatePlan

# The snapshots that one request may save. Each takes as much room as many blocks of KV.
MAX_SNAPSHOTS = 6
# A prompt with this many new blocks may be a document, followed by a question of a few blocks.
_DOCUMENT_BLOCKS, _QUESTION_BLOCKS = 16, 4


@dataclass(slots=True)
class Hit:
    """The longest prefix from which a request can resume."""

    length: int = 0
    # The KV of its whole blocks, and the block from which the rest is copied.
    blocks: list[int] = field(default_factory=list)
    partial: int | None = None
    snapshot: "array[int] | None" = None
    # For a model with state: how far the KV alone matches.
    matched: int = 0


class CacheManager:
    """Gives requests their KV blocks and recurrent state, and keeps the prefix cache.

    Recurrent state cannot be rewound, so a model that has it resumes only where a snapshot of it
    was saved. Steps run in order on the device, so a block may be freed while a launched step
    names it: its next owner's writes come later.
    """

    def __init__(
        self,
        pool: BlockPool,
        block_tokens: int,
        state_blocks: int,
        log_blocks: int,
        *,
        prefix_caching: bool,
    ) -> None:
        self.pool = pool
        self._block_tokens = block_tokens
        self._state_blocks = state_blocks
        self._log_blocks = log_blocks
        self._prefix_caching = prefix_caching
        self._copies: dict[int, int] = {}

    def caches(self, sequence: SequenceState) -> bool:
        return self._prefix_caching and not sequence.canary

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_tokens) + self._state_blocks

    def find(self, sequence: SequenceState) -> Hit:
        """Rows that were already asked for are computed, whatever is cached."""
        if not self.caches(sequence):
            return Hit()
        upto = sequence.reusable
        if sequence.slices:
            upto = min(upto, sequence.slices[0].position)
        hit = self._find_kv(sequence.prefixes, upto)
        return self._find_snapshot(sequence.prefixes, hit, upto) if self._state_blocks else hit

    def _find_kv(self, prefixes: Prefixes, upto: int) -> Hit:
        hit = Hit()
        for length in prefixes.lengths(0, upto):
            block, whole = self.pool.find(prefixes.name(length)), length % self._block_tokens == 0
            if block is None:
                if whole:
                    break
            elif whole:
                hit.length, hit.partial = length, None
                hit.blocks.append(block)
            else:
                hit.length, hit.partial = length, block
        return hit

    def _find_snapshot(self, prefixes: Prefixes, kv: Hit, upto: int) -> Hit:
        """The longest that has its KV too. It may lie where this request would never save one."""
        pool, size = self.pool, self._block_tokens
        for blocks in range(len(kv.blocks), -1, -1):
            for length in sorted(pool.snapshot_lengths(prefixes.name(blocks * size)), reverse=True):
                if length <= upto and (snapshot := pool.find_snapshot(prefixes.name(length))):
                    partial = pool.find(prefixes.name(length)) if length % size else None
                    if partial is not None or length % size == 0:
                        return Hit(length, kv.blocks[:blocks], partial, snapshot, kv.length)
        return Hit(matched=kv.length)

    def reserve(self, sequence: SequenceState, hit: Hit) -> bool:
        """Holds the hit, and new blocks for the state and all other known tokens, if there are."""
        pool, snapshot = self.pool, hit.snapshot
        shared = [*hit.blocks, *(snapshot or ())]
        new = self.blocks_for(len(sequence.tokens)) - len(hit.blocks)
        new_kv = new - self._state_blocks
        if (taken := pool.acquire(shared, new)) is not None:
            sequence.state = array("i", taken[new_kv:])
            sequence.snapshots = [snapshot] if snapshot else []
        elif (
            snapshot
            and not pool.is_held(snapshot[0])
            and (taken := pool.acquire(shared, new_kv)) is not None
        ):
            # A hit must not need more room than a miss, so the snapshot becomes the state itself.
            pool.drop_snapshot(snapshot)
            sequence.state = snapshot
        else:
            return False
        if hit.partial is not None:
            # The source needs no hold: nothing writes to the cache before the next step's copies.
            self._copies[taken[0]] = hit.partial
        sequence.blocks = array("i", hit.blocks + taken[:new_kv])
        sequence.resume_from, sequence.computed = snapshot, hit.length
        sequence.published = len(hit.blocks) * self._block_tokens
        self.choose_snapshots(sequence, hit)
        return True

    def grow(self, sequence: SequenceState) -> bool:
        """Makes sure that its last known token has a slot, if a block can be had."""
        if sequence.known > len(sequence.blocks) * self._block_tokens:
            if (block := self.pool.acquire((), 1)) is None:
                return False
            sequence.blocks.extend(block)
        return True

    def room_for_draft(self, sequence: SequenceState, tokens: int, reserved: int) -> int:
        """Returns how many of a draft's tokens fit. It leaves `reserved` blocks free."""
        slots = len(sequence.blocks) * self._block_tokens - sequence.known
        new_kv = max(0, -((slots - tokens) // self._block_tokens))
        new_log = self._log_blocks - len(sequence.draft_log)
        if not new_kv + new_log:
            return tokens
        if new_kv + new_log + reserved > self.pool.free:
            return 0 if new_log else min(tokens, slots)
        taken = self.pool.acquire((), new_kv + new_log)
        assert taken
        sequence.blocks.extend(taken[:new_kv])
        sequence.draft_log.extend(taken[new_kv:])
        return tokens

    def take_copies(self) -> dict[int, int]:
        copies, self._copies = self._copies, {}
        return copies

    def choose_snapshots(self, sequence: SequenceState, hit: Hit) -> None:
        """Chooses the lengths after which later prompts are most likely to differ from this one."""
        if not self._state_blocks or not self.caches(sequence):
            return
        size, last = self._block_tokens, sequence.cut_before(sequence.prompt_tokens - 1)
        messages, pictures = sequence.cache_points, sequence.picture_ends()
        likeliest = [
            *sequence.snapshot_points,  # promised to requests that wait for this one
            last,  # the same prompt again, or its other choices
            *(messages[-1:] or [last // size * size]),  # the next turn
            *pictures[-1:],  # another question about the pictures
            *messages[:1],  # another conversation under this system prompt
        ]
        # An earlier prompt began like this one, and went on differently from there.
        near = any(0 <= hit.matched - point < size for point in [hit.length, *likeliest])
        if not near:
            likeliest.insert(len(sequence.snapshot_points), hit.matched)
        if last - max([hit.length, *pictures[-1:]]) >= _DOCUMENT_BLOCKS * size:
            likeliest.append((last // size - _QUESTION_BLOCKS) * size)
        points = dict.fromkeys([*likeliest, *sorted([*messages, *pictures], reverse=True)])
        sequence.snapshot_points = sorted([p for p in points if p > hit.length][:MAX_SNAPSHOTS])

    def promise(self, leader: SequenceState, lengths: list[int]) -> int:
        """The longest of these prefixes, in ascending order, that `leader` will leave a hit for."""
        if not self._state_blocks:
            return lengths[-1]
        points = leader.snapshot_points
        best = max(set(points).intersection(lengths), default=0)
        longest = lengths[-1]
        worthwhile = longest - best >= self._block_tokens and longest > leader.computed
        if worthwhile and len(points) < MAX_SNAPSHOTS:
            insort(points, longest)
            return longest
        return best

    def plan_states(self, chunks: list[Chunk], most_snapshots: int) -> None:
        """Call it once the step's requests have their blocks: snapshots get only what is left."""
        if not self._state_blocks:
            return
        # Held until the whole step is planned, so that none of its chunks writes them as well.
        held: list[int] = []
        for chunk in chunks:
            sequence = chunk.sequence
            source = sequence.resume_from or (sequence.state if chunk.start else None)
            if source and source is not sequence.state:
                held += source
            sequence.resume_from = None
            chunk.state = StatePlan(source, sequence.state, [])
            if sequence.draft_log:
                chunk.state.log, chunk.state.replayed = sequence.draft_log, sequence.logged
                sequence.logged = 0
                if not chunk.draft:
                    held += sequence.draft_log
                    sequence.draft_log = array("i")
            for length in () if chunk.decoding else sequence.snapshot_points:
                if (
                    chunk.start < length <= chunk.start + chunk.count
                    and most_snapshots
                    and not self.pool.find_snapshot(sequence.prefixes.name(length))
                    and (blocks := self.pool.acquire_snapshot(self._state_blocks))
                ):
                    chunk.state.snapshots.append((length, blocks))
                    sequence.snapshots.append(blocks)
                    held += blocks
                    most_snapshots -= 1
        self.pool.release(held)

    def publish(self, chunk: Chunk, stop: int) -> None:
        """Finite logits after `stop` tokens vouch for all the KV and state that led to them."""
        sequence = chunk.sequence
        if self.caches(sequence):
            name = sequence.prefixes.name
            for length in sequence.prefixes.lengths(sequence.published, stop):
                self.pool.publish(name(length), sequence.blocks[(length - 1) // self._block_tokens])
            for length, blocks in chunk.state.snapshots if chunk.state else ():
                stem = name(length - length % self._block_tokens)
                self.pool.publish_snapshot(blocks, name(length), stem, length)
        sequence.published = stop

    def discard(self, chunk: Chunk) -> None:
        """Frees the snapshots of a chunk that will not be published."""
        for _, blocks in chunk.state.snapshots if chunk.state else ():
            self.pool.drop_snapshot(blocks)

    def release(self, sequence: SequenceState) -> None:
        if self._copies:
            for block in sequence.blocks:
                self._copies.pop(block, None)
        if sequence.resume_from and sequence.resume_from is not sequence.state:
            self.pool.release(sequence.resume_from)
        self.pool.release(sequence.state + sequence.draft_log)
        # Its snapshots are then as recent as the KV that they go with, however long it ran.
        for snapshot in reversed(sequence.snapshots):
            self.pool.touch_snapshot(snapshot)
        self.pool.release(reversed(sequence.blocks))
        sequence.blocks, sequence.state, sequence.resume_from = array("i"), array("i"), None
        sequence.snapshot_points, sequence.snapshots = [], []
        sequence.draft_log = array("i")
        sequence.computed = sequence.published = sequence.logged = 0
