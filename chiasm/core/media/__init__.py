"""Reads documents and videos. Their decoders run in worker processes, never in the caller's."""

from chiasm.core.media.excerpt import Excerpt
from chiasm.core.media.files import Document, Video, VideoInfo
from chiasm.core.media.kinds import DOCUMENT_SUFFIXES, VIDEO_SUFFIXES, Kind, kind_of
from chiasm.core.media.workers import Workers

__all__ = [
    "DOCUMENT_SUFFIXES",
    "VIDEO_SUFFIXES",
    "Document",
    "Excerpt",
    "Kind",
    "Video",
    "VideoInfo",
    "Workers",
    "kind_of",
]
