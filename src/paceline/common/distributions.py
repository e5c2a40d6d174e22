"""SB3's distributions over actions: objects that a policy keeps, and fills with `proba_distribution` at each call.

They sample and check without reading a tensor in Python, so code that uses them can go on a tape.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Normal

from paceline.common.overrides import OF_DISTRIBUTIONS, patchable
from paceline.common.paths import submodule_getter
from paceline.common.preprocessing import get_action_dim
from paceline.errors import SettingError, SpaceError
from paceline.policies import distributions as ours
from paceline.policies.exploration.sde import StateDependentNoise

__getattr__ = submodule_getter(__name__)


class _OfOneCall:
    """An attribute that `proba_distribution` or `sample` fills. Within `passing`, it leaves the object as it was."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, holder: Any, owner: type | None = None) -> Any:
        if holder is None:
            return self
        if self._name not in (values := _values_of(holder)):
            raise AttributeError(f"There is no {self._name} yet. Call the policy's get_distribution, and read that.")
        return values[self._name]

    def __set__(self, holder: Any, value: Any) -> None:
        _values_of(holder)[self._name] = value


def _values_of(distribution: "Distribution") -> dict[str, Any]:
    return vars(distribution) if distribution.scratch is None else distribution.scratch


@contextlib.contextmanager
def passing(distribution: Any) -> Iterator[None]:
    """What the block fills in is forgotten after it. A call that changed the object couldn't go on a tape."""
    if not isinstance(distribution, Distribution) or distribution.scratch is not None:
        yield
        return
    distribution.scratch = {}
    try:
        yield
    finally:
        distribution.scratch = None


def forget_last_call(distribution: Any) -> None:
    """So that nobody takes what an earlier call filled in for the result of one that ran on a tape."""
    for name in _filled_in(distribution):
        del vars(distribution)[name]


def _filled_in(distribution: Any) -> list[str]:
    return [name for name in vars(distribution) if isinstance(getattr(type(distribution), name, None), _OfOneCall)]


def sum_independent_dims(tensor: Tensor) -> Tensor:
    return tensor.sum(dim=1) if tensor.ndim > 1 else tensor.sum()


@patchable(OF_DISTRIBUTIONS)
class Distribution:
    """A subclass writes `proba_distribution_net`, `proba_distribution`, `log_prob`, `entropy`, `sample` and `mode`."""

    scratch: dict[str, Any] | None = None
    distribution: Any = _OfOneCall()

    def __init__(self) -> None:
        super().__init__()
        self.scratch = None

    def __getstate__(self) -> dict[str, Any]:
        """Without the last call's tensors, which may be part of a graph."""
        return {name: x for name, x in vars(self).items() if name not in _filled_in(self)}

    def proba_distribution_net(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def proba_distribution(self, *args: Any, **kwargs: Any) -> Self:
        raise NotImplementedError

    def log_prob(self, actions: Tensor) -> Tensor:
        raise NotImplementedError

    def entropy(self) -> Tensor | None:
        """None if it has no closed form."""
        raise NotImplementedError

    def sample(self) -> Tensor:
        raise NotImplementedError

    def mode(self) -> Tensor:
        raise NotImplementedError

    def get_actions(self, deterministic: bool = False) -> Tensor:
        return self.mode() if deterministic else self.sample()

    def actions_from_params(self, *args: Any, deterministic: bool = False, **kwargs: Any) -> Tensor:
        """Takes the arguments of `proba_distribution`."""
        if args and isinstance(args[-1], bool):
            args, deterministic = args[:-1], args[-1]
        self.proba_distribution(*args, **kwargs)
        return self.get_actions(deterministic=deterministic)

    def log_prob_from_params(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        actions = self.actions_from_params(*args, **kwargs)
        return actions, self.log_prob(actions)


@patchable(OF_DISTRIBUTIONS)
class DiagGaussianDistribution(Distribution):
    def __init__(self, action_dim: int) -> None:
        super().__init__()
        self.action_dim = action_dim

    def proba_distribution_net(self, latent_dim: int, log_std_init: float = 0.0) -> tuple[nn.Module, nn.Parameter]:
        return nn.Linear(latent_dim, self.action_dim), nn.Parameter(torch.full([self.action_dim], float(log_std_init)))

    def proba_distribution(self, mean_actions: Tensor, log_std: Tensor) -> Self:
        self.distribution = Normal(mean_actions, log_std.exp(), validate_args=False)
        return self

    def log_prob(self, actions: Tensor) -> Tensor:
        return sum_independent_dims(self.distribution.log_prob(actions))

    def entropy(self) -> Tensor | None:
        return sum_independent_dims(self.distribution.entropy())

    def sample(self) -> Tensor:
        return self.distribution.rsample()

    def mode(self) -> Tensor:
        return self.distribution.mean


class TanhBijector:
    def __init__(self, epsilon: float = 1e-6) -> None:
        self.epsilon = epsilon

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.tanh()

    @staticmethod
    def atanh(x: Tensor) -> Tensor:
        return (x.log1p() - x.neg().log1p()) / 2

    @staticmethod
    def inverse(y: Tensor) -> Tensor:
        """Finite even at ±1."""
        edge = 1 - torch.finfo(y.dtype).eps
        return TanhBijector.atanh(y.clamp(-edge, edge))

    def log_prob_correction(self, x: Tensor) -> Tensor:
        """log tanh'(x)."""
        return (1 - x.tanh().square() + self.epsilon).log()


@patchable(OF_DISTRIBUTIONS)
class SquashedDiagGaussianDistribution(DiagGaussianDistribution):
    """tanh of a Gaussian (Haarnoja et al. 2018, appendix C)."""

    gaussian_actions: Any = _OfOneCall()

    def __init__(self, action_dim: int, epsilon: float = 1e-6) -> None:
        super().__init__(action_dim)
        self.epsilon, self.gaussian_actions = epsilon, None

    def log_prob(self, actions: Tensor, gaussian_actions: Tensor | None = None) -> Tensor:
        before = TanhBijector.inverse(actions) if gaussian_actions is None else gaussian_actions
        return super().log_prob(before) - (1 - actions.square() + self.epsilon).log().sum(dim=1)

    def entropy(self) -> None:
        return None

    def sample(self) -> Tensor:
        return self._squashed(super().sample())

    def mode(self) -> Tensor:
        return self._squashed(super().mode())

    def _squashed(self, before: Tensor) -> Tensor:
        self.gaussian_actions = before
        return before.tanh()

    def log_prob_from_params(self, mean_actions: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
        actions = self.actions_from_params(mean_actions, log_std)
        return actions, self.log_prob(actions, self.gaussian_actions)


@patchable(OF_DISTRIBUTIONS)
class StateDependentNoiseDistribution(DiagGaussianDistribution):
    """gSDE. The noise is `latent_sde @ θ`, and `sample_weights` draws θ."""

    _latent_sde: Any = _OfOneCall()

    def __init__(
        self,
        action_dim: int,
        full_std: bool = True,
        use_expln: bool = False,
        squash_output: bool = False,
        learn_features: bool = False,
        epsilon: float = 1e-6,
    ) -> None:
        super().__init__(action_dim)
        self.full_std, self.use_expln, self.learn_features, self.epsilon = full_std, use_expln, learn_features, epsilon
        self.bijector = TanhBijector(epsilon) if squash_output else None
        self.latent_sde_dim = 0
        self._units: dict[int, Tensor] = {}
        """θ / σ by the number of envs. Each is refilled in place, so that a tape can read it."""

    def formulas(self) -> StateDependentNoise:
        return StateDependentNoise(self.latent_sde_dim, self.action_dim, self.full_std, self.use_expln)

    def proba_distribution_net(
        self, latent_dim: int, log_std_init: float = -2.0, latent_sde_dim: int | None = None
    ) -> tuple[nn.Module, nn.Parameter]:
        self.latent_sde_dim = latent_sde_dim or latent_dim
        self.sample_weights(log_std := self.formulas().new_log_std(log_std_init))
        return nn.Linear(latent_dim, self.action_dim), log_std

    def get_std(self, log_std: Tensor) -> Tensor:
        return self.formulas().std(log_std)

    def sample_weights(self, log_std: Tensor, batch_size: int = 1) -> None:
        self._log_std = log_std
        for count in {1, batch_size}:
            unit = torch.randn(count, self.latent_sde_dim, self.action_dim, device=log_std.device)
            if self.scratch is not None:
                self.scratch["unit"] = unit
            elif count in self._units and self._units[count].device == unit.device:
                self._units[count].copy_(unit)
            else:
                self._units[count] = unit

    @property
    def exploration_mat(self) -> Tensor:
        return self._weights(1)[0]

    @property
    def exploration_matrices(self) -> Tensor:
        return self._weights(max(self._units))

    def _weights(self, count: int) -> Tensor:
        unit = self.scratch.get("unit") if self.scratch else None
        if unit is None:
            unit = self._units[count if count in self._units else 1]
        return unit.to(self._log_std.device) * self.get_std(self._log_std)

    def get_noise(self, latent_sde: Tensor) -> Tensor:
        features, weights = latent_sde if self.learn_features else latent_sde.detach(), self._weights(len(latent_sde))
        return features @ weights[0] if len(weights) == 1 else (features.unsqueeze(2) * weights).sum(dim=1)

    def proba_distribution(self, mean_actions: Tensor, log_std: Tensor, latent_sde: Tensor) -> Self:  # type: ignore[override]
        self._latent_sde = features = latent_sde if self.learn_features else latent_sde.detach()
        variance = features.square() @ self.get_std(log_std).square()
        self.distribution = Normal(mean_actions, (variance + self.epsilon).sqrt(), validate_args=False)
        return self

    def log_prob(self, actions: Tensor) -> Tensor:
        if self.bijector is None:
            return super().log_prob(actions)
        before = self.bijector.inverse(actions)
        return super().log_prob(before) - self.bijector.log_prob_correction(before).sum(dim=1)

    def entropy(self) -> Tensor | None:
        return super().entropy() if self.bijector is None else None

    def sample(self) -> Tensor:
        return self._bounded(self.distribution.mean + self.get_noise(self._latent_sde))

    def mode(self) -> Tensor:
        return self._bounded(self.distribution.mean)

    def _bounded(self, actions: Tensor) -> Tensor:
        return actions if self.bijector is None else self.bijector.forward(actions)


def _drawn(choice: Any) -> Tensor:
    logits = choice.logits.detach()
    return ours.Categorical(logits.reshape(-1, logits.shape[-1])).sample().reshape(logits.shape[:-1])


@patchable(OF_DISTRIBUTIONS)
class CategoricalDistribution(Distribution):
    def __init__(self, action_dim: int) -> None:
        super().__init__()
        self.action_dim = action_dim

    def proba_distribution_net(self, latent_dim: int) -> nn.Module:
        return nn.Linear(latent_dim, self.action_dim)

    def proba_distribution(self, action_logits: Tensor) -> Self:
        self.distribution = Categorical(logits=action_logits, validate_args=False)
        return self

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.distribution.log_prob(actions)

    def entropy(self) -> Tensor:
        return self.distribution.entropy()

    def sample(self) -> Tensor:
        return _drawn(self.distribution)

    def mode(self) -> Tensor:
        return self.distribution.logits.argmax(dim=-1)


@patchable(OF_DISTRIBUTIONS)
class MultiCategoricalDistribution(Distribution):
    """`distribution` is a list, with a Categorical for each component."""

    def __init__(self, action_dims: Sequence[int]) -> None:
        super().__init__()
        self.action_dims = [int(count) for count in action_dims]

    def proba_distribution_net(self, latent_dim: int) -> nn.Module:
        return nn.Linear(latent_dim, sum(self.action_dims))

    def proba_distribution(self, action_logits: Tensor) -> Self:
        parts = action_logits.split(self.action_dims, dim=1)
        self.distribution = [Categorical(logits=part, validate_args=False) for part in parts]
        return self

    def log_prob(self, actions: Tensor) -> Tensor:
        return _total([each.log_prob(x) for each, x in zip(self.distribution, actions.unbind(1), strict=True)])

    def entropy(self) -> Tensor:
        return _total([each.entropy() for each in self.distribution])

    def sample(self) -> Tensor:
        return torch.stack([_drawn(each) for each in self.distribution], dim=1)

    def mode(self) -> Tensor:
        return torch.stack([each.logits.argmax(dim=1) for each in self.distribution], dim=1)


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


@patchable(OF_DISTRIBUTIONS)
class BernoulliDistribution(Distribution):
    def __init__(self, action_dims: int) -> None:
        super().__init__()
        self.action_dims = action_dims

    def proba_distribution_net(self, latent_dim: int) -> nn.Module:
        return nn.Linear(latent_dim, self.action_dims)

    def proba_distribution(self, action_logits: Tensor) -> Self:
        self.distribution = Bernoulli(logits=action_logits, validate_args=False)
        return self

    def log_prob(self, actions: Tensor) -> Tensor:
        return ours.Bits(self.distribution.logits).log_prob(actions)

    def entropy(self) -> Tensor:
        return ours.Bits(self.distribution.logits).entropy()

    def sample(self) -> Tensor:
        probs = self.distribution.probs
        return (torch.rand_like(probs) < probs).float()

    def mode(self) -> Tensor:
        return (self.distribution.probs > 0.5).float()


def make_proba_distribution(
    action_space: Space, use_sde: bool = False, dist_kwargs: dict[str, Any] | None = None
) -> Distribution:
    options = dist_kwargs or {}
    match action_space:
        case spaces.Box():
            cls = StateDependentNoiseDistribution if use_sde else DiagGaussianDistribution
            return cls(get_action_dim(action_space), **options)
        case spaces.Discrete():
            return CategoricalDistribution(int(action_space.n), **options)
        case spaces.MultiDiscrete():
            return MultiCategoricalDistribution(action_space.nvec.ravel().tolist(), **options)
        case spaces.MultiBinary():
            return BernoulliDistribution(get_action_dim(action_space), **options)
    raise SpaceError(f"SB3 has no distribution for {action_space}. The policy's get_distribution gives Paceline's.")


def kl_divergence(dist_true: Any, dist_pred: Any) -> Tensor:
    """KL(true ‖ pred), also of what a plain agent's `get_distribution` gives. A Gaussian's is by component."""
    true, predicted = dist_true.distribution, dist_pred.distribution
    if not isinstance(true, list):
        return torch.distributions.kl_divergence(true, predicted)
    return _total([torch.distributions.kl_divergence(*pair) for pair in zip(true, predicted, strict=True)])


def as_ours(distribution: Any) -> ours.Distribution:
    """For TRPO, which needs the divergence in closed form."""
    inner = distribution.distribution
    if isinstance(inner, Normal) and distribution.entropy() is not None:
        return ours.Gaussian(inner.mean, inner.stddev.log())
    if isinstance(inner, Categorical):
        return ours.Categorical(inner.logits)
    if isinstance(inner, Bernoulli):
        return ours.Bits(inner.logits)
    if isinstance(inner, list):
        return ours.Joint([ours.Choices(each.logits, 1) for each in inner])
    raise SettingError(f"TRPO can't take the get_distribution of a {type(distribution).__name__}. Use PPO.")
