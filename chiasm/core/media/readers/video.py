"""Decodes single frames of a video with FFmpeg, seeking to the keyframe before each."""

import io
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NoReturn

import av
from av.container import InputContainer
from PIL import Image

from chiasm.core.images import other_files
from chiasm.core.limits import MAX_IMAGE_PIXELS
from chiasm.core.media import kinds
from chiasm.core.media.files import VideoInfo
from chiasm.core.media.readers.base import unreadable

_DECODER_THREADS = 4
# A file is cut short if its packets end this much before the duration in its header.
_MISSING_S = 1.0
# PyAV 18 refuses a title that is not UTF-8 unless told otherwise. 19 takes it, and not this
# setting.
_ANY_METADATA: dict[str, Any] = (
    {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
)
# By the counterclockwise angle in the display matrix.
_UPRIGHT = {
    90: Image.Transpose.ROTATE_90,
    180: Image.Transpose.ROTATE_180,
    270: Image.Transpose.ROTATE_270,
}


class Reader:
    """An open video, and a decoder that stays where its last frame was.

    Headers may lack a frame count or a rate, or be wrong about them. So the packets are listed,
    without being decoded, and their timestamps alone say which frame is on display when.
    """

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._open()
        self._time_base = float(self._stream.time_base or 1)
        # The timestamps of all frames, and of those at which decoding can begin, in order.
        self._shown, self._keyframes, self._last_duration = self._list_packets()
        self._frames: Iterator[av.VideoFrame] = iter(())
        self._current: av.VideoFrame | None = None
        self._wanted = 0

    def info(self) -> VideoInfo:
        count, span = len(self._shown), self._shown[-1] - self._shown[0]
        duration_s = (span + (self._last_duration or span / max(1, count - 1))) * self._time_base
        fps = float(self._stream.average_rate or 0)
        # Timestamps are rounded, so the header's rate is the more exact one if they agree.
        if abs(duration_s * fps - count) > 0.5:
            fps = count / duration_s if duration_s else 1
        return VideoInfo(self.frame_at(0).size, count, fps)

    def frame_at(self, time_s: float) -> Image.Image:
        index = bisect_right(self._shown, self._shown[0] + time_s / self._time_base) - 1
        frame = self._decode(self._shown[max(0, index)])
        picture = Image.fromarray(frame.to_ndarray(format="rgb24"))
        turn = _UPRIGHT.get(frame.rotation % 360)
        return picture if turn is None else picture.transpose(turn)

    def _open(self) -> None:
        """The demuxer is named, so a playlist is never probed for, and it may open nothing."""
        if (container := kinds.video_container(self._data)) is None:
            kind = other_files.identify(self._data) or "not a known kind of video"
            raise unreadable(f"is {kind}. Send a video in MP4, MOV, WebM, MKV or GIF.")
        self._container: InputContainer = av.open(
            io.BytesIO(self._data),
            "r",
            format=container,
            container_options={"protocol_whitelist": "none"},
            io_open=_refuse_to_open,
            **_ANY_METADATA,
        )
        cover = av.stream.Disposition.attached_pic
        streams = [s for s in self._container.streams.video if not s.disposition & cover]
        if not streams:
            raise unreadable("has no video track.")
        self._stream = streams[0]
        if (decoder := self._stream.codec_context) is None:
            raise unreadable("has a video track in a codec that cannot be decoded.")
        decoder.options = {"max_pixels": str(MAX_IMAGE_PIXELS)}
        decoder.thread_type, decoder.thread_count = "AUTO", _DECODER_THREADS

    def _list_packets(self) -> tuple["array[int]", list[int], int]:
        shown, keyframes = array("q"), []
        # By stream: the last timestamp, and that packet's duration.
        ends: dict[int, tuple[int, int]] = {}
        video = self._stream.index
        for packet in self._container.demux():
            if (pts := packet.pts) is None:
                continue
            if (index := packet.stream_index) not in ends or pts > ends[index][0]:
                ends[index] = pts, packet.duration or 0
            if index == video:
                if packet.is_corrupt:
                    raise unreadable(f"is cut short or corrupt at {pts * self._time_base:.1f} s.")
                if packet.is_keyframe:
                    keyframes.append(pts)
                if keyframes and not packet.is_discard and pts >= keyframes[0]:
                    shown.append(pts)
        if not shown:
            raise unreadable("has no frames. It is truncated, or its video is in another file.")
        streams = self._container.streams
        end_s = max(float(sum(end) * (streams[i].time_base or 0)) for i, end in ends.items())
        if (promised_s := (self._container.duration or 0) / av.time_base) > end_s + _MISSING_S:
            raise unreadable(f"is cut short: it ends at {end_s:.1f} s of {promised_s:.1f} s.")
        # Each frame of a GIF is drawn over the one before.
        keyframes = keyframes[:1] if self._container.format.name == "gif" else sorted(keyframes)
        return array("q", sorted(shown)), keyframes, ends[video][1]

    def _decode(self, pts: int) -> av.VideoFrame:
        keyframe = max(0, bisect_right(self._keyframes, pts) - 1)
        self._wanted, current = pts, self._current
        if current is not None and _pts(current) == pts:
            return current
        if current is None or not self._keyframes[keyframe] <= _pts(current) < pts:
            self._seek(keyframe)
        frame = self._advance()
        if keyframe and (frame is None or _pts(frame) != pts):
            # A demuxer may land late, and an open GOP's first frames need the keyframe before.
            self._seek(keyframe - 1)
            frame = self._advance()
        if frame is None or frame.is_corrupt:
            raise unreadable("cannot be decoded: the video is truncated or corrupt.")
        return frame

    def _advance(self) -> av.VideoFrame | None:
        """The wanted frame or, if its packet holds none, the next."""
        self._current = next((f for f in self._frames if _pts(f) >= self._wanted), None)
        return self._current

    def _seek(self, keyframe: int) -> None:
        if keyframe:
            self._container.seek(self._keyframes[keyframe], stream=self._stream)
        else:  # which also works where there is no index
            self._container.close()
            self._open()
        self._frames = self._decoded()

    def _decoded(self) -> Iterator[av.VideoFrame]:
        decoder = self._stream.codec_context
        # On the way to the wanted frame, only those that others are predicted from matter. Other
        # decoders read this setting only once, or would skip frames that are needed.
        may_skip = decoder.name == "h264"
        for packet in self._container.demux(self._stream):
            is_passed = may_skip and packet.pts is not None and packet.pts < self._wanted
            decoder.skip_frame = "NONREF" if is_passed else "DEFAULT"
            yield from decoder.decode(packet)


def _pts(frame: av.VideoFrame) -> int:
    return frame.pts or 0


def _refuse_to_open(url: str, flags: int, options: dict[str, str]) -> NoReturn:
    raise unreadable("refers to another file or address, which is never opened.")
