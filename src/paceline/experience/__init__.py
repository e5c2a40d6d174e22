"""Internal. Experience, and the ways to draw from it. Import its public classes from `paceline`."""

from paceline.experience.batch import Batch
from paceline.experience.episodic import EpisodicReplay
from paceline.experience.hindsight import HerReplayBuffer
from paceline.experience.queue import RandomAccessQueue
from paceline.experience.replay import Replay
from paceline.experience.transition import Transition

__all__ = ["Batch", "EpisodicReplay", "HerReplayBuffer", "RandomAccessQueue", "Replay", "Transition"]
