"""Videos as people save them. Each frame shows its own number."""

import io
import random
import struct

import av
import numpy as np
import pytest
from PIL import Image

from chiasm.core.errors import ChiasmError
from chiasm.core.media import Video, Workers, kind_of
from chiasm.core.media.readers.video import Reader
from tests.support.media import number_of, numbered_frame, numbered_pdf, video_of
from tests.support.pictures import file_of

FRAMES = [numbered_frame(number) for number in range(50)]
FILES = {
    "H.264 in MP4": {},
    "HEVC in MOV": {"format": "mov", "codec": "libx265"},
    "VP9 in WebM": {"format": "webm", "codec": "libvpx-vp9"},
    "AV1 in MKV": {"format": "matroska", "codec": "libsvtav1"},
    "H.264 in MKV": {"format": "matroska"},
    "fragments, with no frame count": {"movflags": "frag_keyframe+empty_moov"},
    "a recorder's WebM, with no duration": {"format": "webm", "codec": "libvpx-vp9", "live": "1"},
    "GIF": {"format": "gif", "codec": "gif"},
}


@pytest.fixture(scope="module")
def workers():
    with Workers(1) as pool:
        yield pool


def frame_at(video, time_s):
    return Image.frombytes("RGB", *video.frame_at(time_s))


@pytest.mark.parametrize("name", FILES)
def test_every_frame_is_found_in_any_order(workers, name):
    data = video_of(FRAMES, **FILES[name])
    video = Video(workers, data)
    assert kind_of(data) == ("picture" if name == "GIF" else "video")
    assert video.info() == ((128, 64), 50, 10)
    order = [*range(0, 50, 3), 49, 49, *random.Random(0).sample(range(50), 50)]
    assert [number_of(frame_at(video, (n + 0.5) / 10)) for n in order] == order


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_a_phones_rotation(workers, degrees):
    video = Video(workers, video_of(FRAMES[:8], rotation=degrees))
    assert video.info().size == ((128, 64) if degrees == 180 else (64, 128))
    assert number_of(frame_at(video, 0.55).rotate(-degrees, expand=True)) == 5


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_a_variable_rate_is_read_by_the_clock(workers, format):
    times_ms = [*range(0, 400, 10), *range(400, 10_400, 1000)]
    video = Video(workers, video_of(FRAMES, format, times_ms=times_ms))
    _, frames, fps = video.info()
    assert frames == 50 and 9.4 <= frames / fps <= 10.4
    assert [number_of(frame_at(video, time_s)) for time_s in (0.105, 1, 5, 99)] == [10, 40, 44, 49]


def test_a_gif_whose_frames_are_only_their_changes(workers):
    data = file_of(FRAMES[0], "GIF", save_all=True, append_images=FRAMES[1:], duration=100)
    assert [number_of(frame_at(Video(workers, data), t)) for t in (4.35, 2.15)] == [43, 21]


def test_a_clip_that_was_trimmed_and_whose_sound_is_longer(workers):
    """Trimming keeps the frames since the keyframe before, and an edit list hides them."""
    file = io.BytesIO()
    with av.open(io.BytesIO(video_of(FRAMES))) as whole, av.open(file, "w", format="mp4") as clip:
        track = clip.add_stream_from_template(source := whole.streams.video[0])
        sound = clip.add_stream("aac", 8000, layout="mono")
        for packet in (packet for packet in whole.demux(source) if packet.size):
            cut = int(0.7 / source.time_base + 0.5)
            packet.pts, packet.dts, packet.stream = packet.pts - cut, packet.dts - cut, track
            clip.mux(packet)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 64_000), "f4"), "fltp", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        clip.mux([*sound.encode(silence), *sound.encode()])
    video = Video(workers, file.getvalue())
    assert video.info() == ((128, 64), 43, 10)
    assert [number_of(frame_at(video, t)) for t in (4.25, 0.05, 0.55)] == [49, 7, 12]


def test_a_mov_whose_frames_lie_in_another_file_is_refused(workers, tmp_path):
    (other := tmp_path / "other.mov").write_bytes(data := video_of(FRAMES, "mov"))
    # An alias record with one field, the absolute path, takes the place of "this same file".
    path = bytes(other) + b"\0" * (len(bytes(other)) % 2)
    record = bytes(154) + struct.pack(">hh", 2, len(path)) + path + struct.pack(">hh", -1, 0)
    alias, at = struct.pack(">I4s", 8 + len(record), b"alis") + record, data.rindex(b"dref") + 12
    movie = bytearray(data[:at] + alias + data[at + 12 :])
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        start = movie.index(box, data.rindex(b"moov")) - 4
        struct.pack_into(
            ">I", movie, start, int.from_bytes(movie[start : start + 4]) + len(alias) - 12
        )
    movie[data.index(b"mdat") + 4 : data.rindex(b"moov") - 4] = bytes(
        data.rindex(b"moov") - data.index(b"mdat") - 8
    )
    (referring := tmp_path / "referring.mov").write_bytes(movie)
    trusting = {"enable_drefs": "1", "use_absolute_path": "1"}
    with av.open(str(referring), container_options=trusting) as container:
        assert len(list(container.decode(video=0))) == 50
    with pytest.raises(ChiasmError, match="in another file"):
        Video(workers, bytes(movie)).info()


def test_only_the_frames_since_a_keyframe_are_decoded(monkeypatch):
    reader, decoded = Reader(video_of(map(numbered_frame, range(1200)))), []
    frames = Reader._decoded
    monkeypatch.setattr(Reader, "_decoded", lambda r: (decoded.append(1) or f for f in frames(r)))
    assert [number_of(reader.frame_at(t + 0.05)) for t in (0, 50, 119)] == [0, 500, 1190]
    assert len(decoded) <= 3 * 12


def test_a_title_need_not_be_utf8(workers):
    data = video_of(FRAMES, "matroska")
    assert b"Lavf" in data
    assert Video(workers, data.replace(b"Lavf", b"L\xe4vf")).info().frames == len(FRAMES)


def test_a_wrong_call_is_not_blamed_on_the_file(workers):
    with pytest.raises(ChiasmError, match="The log says why") as caught:
        workers.run(Video(workers, video_of(FRAMES))._file, "it", "info", "an argument too many")
    assert caught.value.code == "internal_error"


def test_bad_videos_are_named(workers, tmp_path):
    (other := tmp_path / "other.mp4").write_bytes(whole := video_of(FRAMES))
    matroska = video_of(FRAMES, "matroska")
    for data, cause in [
        (whole[: len(whole) // 2], "truncated or corrupt"),
        (matroska[: len(matroska) // 2], "cut short"),
        (numbered_pdf(1), "a PDF document"),
        (f"ffconcat version 1.0\nfile {other}\n".encode(), "plain text"),
        (f"#EXTM3U\n#EXTINF:5,\n{other}\n#EXT-X-ENDLIST\n".encode(), "plain text"),
    ]:
        with pytest.raises(ChiasmError, match=cause):
            Video(workers, data).info()
