"""Whatever a release offered must still be there. Never remove a line from its record."""

from pathlib import Path

from tests.support.surface import surface

RELEASES = sorted(Path(__file__).parents[1].glob("data/release-*/surface.txt"))


def test_nothing_that_was_released_has_gone(server):
    released = {line for record in RELEASES for line in record.read_text().splitlines()}
    assert "route POST /v1/chat/completions" in released
    assert sorted(released - surface(server)) == []
