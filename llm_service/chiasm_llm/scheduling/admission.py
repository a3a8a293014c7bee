"""Where requests wait until their prefill is done, and when their pictures go to the encoder."""

from chiasm_llm.scheduling.budget import Budget
from chiasm_llm.scheduling.cache import CacheManager, Hit
from chiasm_llm.scheduling.fairness import FairQueue
from chiasm_llm.scheduling.pages import PagePool
from chiasm_llm.scheduling.sequence import SequenceState


class Admission:
    """The waiting requests, none of which holds a cache block or a slot of the batch.

    A request is in one of three places:
    - The picture queue, if it needs feature rows. It leaves when the next few steps can use them.
    - The prefill queue, from which steps are filled, until its last prompt chunk is planned.
    - Among the followers of a leader: a request that is computing a prefix which they share.
    """

    def __init__(self, budget: Budget, cache: CacheManager, pages: PagePool) -> None:
        self.prefill_queue = FairQueue()
        self.encoders = 1
        self._picture_queue = FairQueue()
        self._budget = budget
        self._cache = cache
        self._pages = pages
        # Every request whose prompt is being fetched or computed, with its followers and the
        # length that each of them waits for.
        self._followers: dict[SequenceState, dict[SequenceState, int]] = {}
        self._leader_of: dict[SequenceState, SequenceState] = {}

    @property
    def lookahead_steps(self) -> int:
        """Each further encoder has one picture in its tower, and is decoding the next."""
        return self._budget.lookahead_steps + 2 * max(0, self.encoders - 1)

    def add(self, sequence: SequenceState) -> None:
        if not sequence.spans:
            self.prefill_queue.add(sequence)
        elif not self._follow(sequence, hit := self._cache.find(sequence)):
            sequence.computed = hit.length
            needs_rows = sequence.has_rows(hit.length, sequence.prompt_tokens)
            (self._picture_queue if needs_rows else self.prefill_queue).add(sequence)

    def remove(self, sequence: SequenceState) -> None:
        """Takes a request out of wherever it is. Its followers go back to the queues."""
        if leader := self._leader_of.pop(sequence, None):
            del self._followers[leader][sequence]
        elif not self.prefill_queue.discard(sequence):
            self._picture_queue.discard(sequence)
        self._requeue(list(self._followers.pop(sequence, ())))

    def prefetch(self) -> None:
        """Asks for the rows of the next pictures, so that the encoder works ahead of prefill."""
        queue = self._picture_queue
        while queue and self._may_prefetch(sequence := queue.first()):
            hit = self._cache.find(sequence)
            if self._follow(sequence, hit):
                queue.discard(sequence)
                continue
            sequence.computed = hit.length
            if sequence.has_rows(hit.length, sequence.prompt_tokens):
                self._pages.want(sequence)
                self._cache.choose_snapshots(sequence, hit)
                self._followers[sequence] = {}
            queue.charge([(sequence, sum(part.rows for part in sequence.slices))], sequence)
            queue.served(sequence)
            self.prefill_queue.add(sequence)

    def defer(self, sequence: SequenceState, hit: Hit) -> bool:
        """Makes a request of the prefill queue a follower, if that saves it enough work."""
        deferred = not sequence.slices and self._follow(sequence, hit)
        if deferred:
            self.prefill_queue.discard(sequence)
        return deferred

    def started(self, sequence: SequenceState) -> None:
        self._followers.setdefault(sequence, {})

    def published(self, leader: SequenceState) -> None:
        """Lets the followers go whose prefix is now in the cache."""
        if (followers := self._followers.get(leader)) is None:
            return
        done = [sequence for sequence, length in followers.items() if length <= leader.published]
        for sequence in done:
            del followers[sequence]
        if leader.published >= leader.prompt_tokens:
            del self._followers[leader]
        self._requeue(done)

    def _requeue(self, followers: list[SequenceState]) -> None:
        for sequence in followers:
            del self._leader_of[sequence]
            self.add(sequence)

    def _may_prefetch(self, sequence: SequenceState) -> bool:
        budget = self._budget
        fetching = [leader for leader in self._followers if leader.slices]
        # A huge prompt counts as one step, or smaller ones would wait for all of it. A tiny one
        # counts as one of the chunks that a step can hold.
        steps = sum(
            min(1, max(1 / budget.prefills, (other.known - other.computed) / budget.tokens))
            for other in fetching
        )
        if steps < self.lookahead_steps:
            return True
        # Another tenant's request, or a more urgent one, does not wait for those to start.
        peers = (other for other in fetching if other.tenant == sequence.tenant)
        is_foremost = all(sequence.priority < other.priority for other in peers)
        return is_foremost and steps < 2 * self.lookahead_steps

    def _follow(self, sequence: SequenceState, hit: Hit) -> bool:
        """Finds the leader that will cache the most of this prompt, and waits for it."""
        if not self._cache.caches(sequence) or sequence.unscored:
            return False
        # Waiting pays for a long enough text, and for any picture.
        picture_ends = [end for end in sequence.picture_ends() if end > hit.length]
        least = min([hit.length + self._budget.min_shared_tokens, *picture_ends[:1]])
        if least >= sequence.prompt_tokens:
            return False
        best, longest = None, least - 1
        for leader in self._followers:
            if sequence.prefixes.begins_like(leader.prefixes, least):
                length = self._offer(leader, sequence, hit, longest)
                if length > longest:
                    best, longest = leader, length
        if best is not None:
            self._followers[best][sequence], self._leader_of[sequence] = longest, best
        return best is not None

    def _offer(self, leader: SequenceState, sequence: SequenceState, hit: Hit, after: int) -> int:
        """The longest prefix beyond `after` for which `sequence` can wait, or 0."""
        if not self._cache.caches(leader):
            return 0
        # A leader that has not started publishes nothing of what it expects to find cached.
        after = max(after, leader.published if leader.blocks else leader.computed)
        upto = min(sequence.prompt_tokens - 1, leader.prompt_tokens)
        lengths = list(sequence.prefixes.common_lengths(leader.prefixes, after, upto))
        if not lengths:
            return 0
        if lengths[-1] > leader.computed:
            # Nobody waits for a less urgent request, and shared text never waits for an encoder.
            needs_encoder = not all(part.arrived for part in leader.slices)
            shares_rows = sequence.has_rows(hit.length, lengths[-1])
            if leader.priority > sequence.priority or (needs_encoder and not shares_rows):
                return 0
        return self._cache.promise(leader, lengths)
