"""How tenants share the queue, and the running requests' slots and blocks."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from operator import attrgetter

from chiasm_llm.scheduling.sequence import FIRST, SequenceState

# After this many requests have passed a tenant's less urgent ones, the oldest of those goes first.
MAX_OVERTAKES = 16

_rank = attrgetter("priority", "id")


class FairQueue:
    """A queue with start-time fair queueing between tenants, and priorities within each.

    A tenant's lead is the tokens that it has had beyond the least served tenant's, divided by its
    weight. The smallest lead goes first. Leads never fall below zero, so idling earns no credit.
    """

    def __init__(self) -> None:
        self._queues: dict[str, list[SequenceState]] = {}
        self._leads: dict[str, float] = {}
        self._overtakes: dict[str, int] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __iter__(self) -> Iterator[SequenceState]:
        """In the order of service. The queue may change meanwhile."""
        for tenant in sorted(self._queues, key=self._lead):
            yield from self._queues.get(tenant, []).copy()

    def first(self) -> SequenceState:
        return self._queues[min(self._queues, key=self._lead)][0]

    def add(self, sequence: SequenceState) -> None:
        insort(self._queues.setdefault(sequence.tenant, []), sequence, key=_rank)

    def discard(self, sequence: SequenceState) -> bool:
        """Returns whether it was in the queue."""
        queue = self._queues.get(sequence.tenant, [])
        index = bisect_left(queue, _rank(sequence), key=_rank)
        if index == len(queue) or queue[index] is not sequence:
            return False
        del queue[index]
        if not queue:
            del self._queues[sequence.tenant]
            self._overtakes.pop(sequence.tenant, None)
        return True

    def served(self, sequence: SequenceState) -> None:
        """Takes out a request that has had its turn, and sees that none it has passed starves."""
        tenant = sequence.tenant
        if not self.discard(sequence) or (queue := self._queues.get(tenant)) is None:
            return
        if queue[-1].priority > sequence.priority > FIRST:
            self._overtakes[tenant] = (self._overtakes.get(tenant, 0) + 1) % MAX_OVERTAKES
            if not self._overtakes[tenant]:
                passed = (other for other in queue if other.priority > sequence.priority)
                oldest = min(passed, key=attrgetter("id"))
                queue.remove(oldest)
                oldest.priority = FIRST
                self.add(oldest)

    def charge(
        self, work: Iterable[tuple[SequenceState, int]], first: SequenceState | None
    ) -> None:
        """Counts each request's tokens. `first` is the first of the queue among them, if any."""
        if not self._queues:
            self._leads.clear()  # nobody waits, so nobody is owed anything
            return
        base = self._lead(first.tenant) if first else min(map(self._lead, self._queues))
        leads = self._leads = {t: lead - base for t, lead in self._leads.items() if lead > base}
        for sequence, tokens in work:
            leads[sequence.tenant] = leads.get(sequence.tenant, 0.0) + tokens / sequence.weight

    def _lead(self, tenant: str) -> float:
        return self._leads.get(tenant, 0.0)


def victim_for(
    newcomer: SequenceState, size: int, running: Collection[SequenceState], slots: int, blocks: int
) -> SequenceState | None:
    """The request that must make way for another tenant's `newcomer`, which needs `size` blocks.

    A tenant's share is the larger of its parts of the `slots` and of the `blocks`, divided by its
    weight. The victim's tenant keeps at least the share that the newcomer's then has, so two
    tenants cannot go on preempting each other.
    """
    by_tenant = defaultdict(list)
    for sequence in running:
        by_tenant[sequence.tenant].append(sequence)

    def share(requests: list[SequenceState], weight: float, extra_blocks: int = 0) -> float:
        held = extra_blocks + sum(len(r.blocks) + len(r.state) for r in requests)
        return max(len(requests) / slots, held / blocks) / weight

    own = share([*by_tenant.pop(newcomer.tenant, []), newcomer], newcomer.weight, size)
    candidates = []
    for requests in by_tenant.values():
        requests.sort(key=_rank)
        victim = requests.pop()  # its least urgent, and of those its newest
        if (left := share(requests, victim.weight)) >= own:
            candidates.append((left, victim))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None
