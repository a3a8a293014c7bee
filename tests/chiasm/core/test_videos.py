"""Videos as people save them. Each frame shows its own number."""

import random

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


def test_only_the_frames_since_a_keyframe_are_decoded(monkeypatch):
    reader, decoded = Reader(video_of(map(numbered_frame, range(1200)))), []
    frames = Reader._decoded
    monkeypatch.setattr(Reader, "_decoded", lambda r: (decoded.append(1) or f for f in frames(r)))
    assert [number_of(reader.frame_at(t + 0.05)) for t in (0, 50, 119)] == [0, 500, 1190]
    assert len(decoded) <= 3 * 12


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
