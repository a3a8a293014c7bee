"""What the gateway may hold at once."""

import contextlib

import pytest

from chiasm.errors import ChiasmError, Code
from chiasm_gateway.capacity import MAX_HELD_BYTES, MAX_PREPARING, Capacity


def test_bytes_are_shared_and_come_back():
    capacity = Capacity()
    with capacity.share() as first, capacity.share() as second:
        first(MAX_HELD_BYTES - 1)
        with pytest.raises(ChiasmError) as caught:
            second(2)
        assert caught.value.code == Code.OVERLOADED
        first(-1)
        second(2)
    first(1)  # from a thread that outlived its request
    with capacity.share() as third:
        third(MAX_HELD_BYTES)


def test_the_line_for_preparing_is_bounded():
    capacity = Capacity()
    for _ in range(2):
        with contextlib.ExitStack() as stack:
            for _ in range(MAX_PREPARING):
                stack.enter_context(capacity.preparing())
            with pytest.raises(ChiasmError, match="full"):
                stack.enter_context(capacity.preparing())
