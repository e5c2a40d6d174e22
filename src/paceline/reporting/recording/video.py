"""MP4 and GIF files, encoded frame by frame with PyAV."""

from fractions import Fraction
from types import ModuleType
from typing import IO, Any

import numpy as np

from paceline.errors import EnvError, MissingExtraError

# In fragments, an MP4 needs no index at its end: memory stays flat, and a killed writer's file still plays.
_MP4_OPTIONS = {"movflags": "empty_moov+default_base_moof", "frag_duration": "1000000", "flush_packets": "1"}
# Without latency, the encoder holds back no frames.
_H264_OPTIONS = {"preset": "veryfast", "tune": "zerolatency", "crf": "20"}
_MAX_GIF_FPS = 50  # browsers slow a faster GIF down to 10


def import_av() -> ModuleType:
    try:
        import av
    except ImportError as error:
        raise MissingExtraError("Recording to MP4 or GIF", "video") from error
    return av


class VideoWriter:
    def __init__(self, file: IO[bytes], fps: float, format: str) -> None:
        self._av, self._file, self._gif = import_av(), file, format == "gif"
        self._rate = Fraction(min(fps, _MAX_GIF_FPS) if self._gif else fps).limit_denominator(1001)
        self._container = self._av.open(file, "w", format=format, options={} if self._gif else _MP4_OPTIONS)
        self._frames = 0
        self._shape: tuple[int, ...] = ()
        self._stream: Any = None
        self._palettes: Any = None

    @property
    def seconds(self) -> float:
        """When the next frame will show."""
        return float(self._frames / self._rate)

    def write(self, frame: Any) -> None:
        self._shape = self._shape or frame.shape
        if frame.shape != self._shape:
            raise EnvError(f"The env drew a frame of shape {frame.shape} after {self._shape}. A video needs one size.")
        height, width, _ = frame.shape
        if not self._gif and (height % 2 or width % 2):  # the colour planes are of half the size
            frame = np.pad(frame, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
        picture = self._av.VideoFrame.from_ndarray(frame, format="rgb24")
        picture.pts, picture.time_base = self._frames, 1 / self._rate
        if self._stream is None:
            self._start(picture.width, picture.height)
        if self._gif:
            self._palettes.push(picture)
            picture = self._palettes.pull()
        self._container.mux(self._stream.encode(picture))
        self._file.flush()  # so that a kill loses no finished fragment
        self._frames += 1

    def _start(self, width: int, height: int) -> None:
        codec, pixels, options = ("gif", "pal8", {}) if self._gif else ("libx264", "yuv420p", _H264_OPTIONS)
        self._stream = self._container.add_stream(codec, rate=self._rate, options=options)
        encoder = self._stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = width, height, pixels
        encoder.thread_count = 1  # the other cores are for training
        if self._gif:
            self._palettes = self._palette_filter(width, height)

    def _palette_filter(self, width: int, height: int) -> Any:
        """Gives each frame a palette of its own. One for the whole file would need all frames in memory."""
        graph = self._av.filter.Graph()
        source = graph.add_buffer(width=width, height=height, format="rgb24", time_base=1 / self._rate)
        split = graph.add("split")
        choose, apply = graph.add("palettegen", "stats_mode=single"), graph.add("paletteuse", "new=1:dither=none")
        source.link_to(split)
        split.link_to(apply, 0, 0)
        split.link_to(choose, 1, 0)
        choose.link_to(apply, 0, 1)
        apply.link_to(graph.add("buffersink"))
        graph.configure()
        return graph

    def end_episode(self) -> None:
        """Episodes follow each other without a mark."""

    def close(self) -> None:
        with self._file, self._container:
            if self._stream is not None:
                self._container.mux(self._stream.encode(None))
