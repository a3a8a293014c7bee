"""`Excerpt` to its protobuf message and back."""

from chiasm.core.media import Excerpt
from chiasm.v1 import media_pb2


def to_message(excerpt: Excerpt) -> media_pb2.Excerpt:
    return media_pb2.Excerpt(
        width=excerpt.size[0],
        height=excerpt.size[1],
        page=excerpt.page,
        dpi=excerpt.dpi,
        times_s=excerpt.times_s,
        time_position=excerpt.time_position,
    )


def of_message(message: media_pb2.Excerpt) -> Excerpt:
    return Excerpt(
        size=(message.width, message.height),
        page=message.page,
        dpi=message.dpi,
        times_s=tuple(message.times_s),
        time_position=message.time_position if message.HasField("time_position") else None,
    )
