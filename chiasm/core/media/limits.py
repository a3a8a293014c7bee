"""Limits on documents and videos. docs/documents.md states them."""

DEFAULT_DPI = 150
MAX_DPI = 1200
# Pages of one document in one request. The file itself may have any number.
MAX_PAGES = 2048
# Frames sampled from one video.
MAX_FRAMES = 2048
MAX_FPS = 120
# Pictures, pages and temporal patches in one request.
MAX_EXCERPTS = 4096
