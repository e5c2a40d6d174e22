"""Values that only TensorBoard can show."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.errors import SettingError


class Media:
    def add_to(self, writer: Any, key: str, step: int) -> None:
        raise NotImplementedError


@dataclass
class Image(Media):
    image: Any
    dataformats: str
    """The order of the axes, such as "HWC"."""

    def add_to(self, writer: Any, key: str, step: int) -> None:
        writer.add_image(key, self.image, step, dataformats=self.dataformats)


@dataclass
class Figure(Media):
    figure: Any
    close: bool

    def add_to(self, writer: Any, key: str, step: int) -> None:
        writer.add_figure(key, self.figure, step, close=self.close)


class _LeftOpen(io.BytesIO):
    def close(self) -> None:
        pass


@dataclass
class Video(Media):
    frames: Any
    """[videos, time, channels, height, width], as bytes or as floats in [0, 1]."""
    fps: float

    def add_to(self, writer: Any, key: str, step: int) -> None:
        """As a GIF of our own making, since PyTorch's writer needs an old MoviePy."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        from paceline.reporting.recording.video import VideoWriter
        from paceline.spaces import tile_images

        frames = np.asarray(self.frames)
        if frames.ndim != 5 or frames.shape[2] not in (1, 3) or not frames.size:
            raise SettingError(f"A Video needs frames of [videos, time, 1 or 3, height, width], not {frames.shape}.")
        frames = frames if frames.dtype == np.uint8 else (frames * 255).clip(0, 255).astype(np.uint8)
        video = VideoWriter(file := _LeftOpen(), self.fps, "gif")
        for pictures in frames.transpose(1, 0, 3, 4, 2):
            video.write(frame := tile_images(pictures).repeat(3 // frames.shape[2], axis=2))
        video.close()
        image = Summary.Image(
            height=frame.shape[0], width=frame.shape[1], colorspace=3, encoded_image_string=file.getvalue()
        )
        writer._get_file_writer().add_summary(Summary(value=[Summary.Value(tag=key, image=image)]), step)  # noqa: SLF001


@dataclass
class HParam(Media):
    hparam_dict: dict[str, Any]
    metric_dict: dict[str, float]
    """Its keys name the logged values that TensorBoard shows beside the settings."""

    def __post_init__(self) -> None:
        if not self.metric_dict:
            raise SettingError("TensorBoard shows hyperparameters only beside metrics. Name one in metric_dict.")

    def add_to(self, writer: Any, key: str, step: int) -> None:
        """The writer's `add_hparams` would start a run of its own."""
        from torch.utils.tensorboard.summary import hparams

        for summary in hparams(dict(self.hparam_dict), dict(self.metric_dict)):
            writer._get_file_writer().add_summary(summary)  # noqa: SLF001
