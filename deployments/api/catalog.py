"""The one place where a request's `model` is resolved. The name is only ever a key."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from warmkv.deployments.api.contract import Fleet, Swaps, UnavailableError
from warmkv.deployments.api.errors import ApiError
from warmkv.deployments.api.jobs import ServedModel
from warmkv.deployments.api.outcome import Outcome
from warmkv.deployments.api.score_sharing import ScoreSharingFleet
from warmkv.deployments.api.settings import ApiSettings
from warmkv.engine.frontend.score_cache import ScoreCache
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.scheduler.request import TokenLimits


@dataclass(frozen=True)
class Target:
    """What a name stands for: what reads and writes the model's text, and what runs it."""

    model: ServedModel
    fleet: Fleet
    swaps: Swaps | None = None

    @classmethod
    def load(
        cls,
        settings: ApiSettings,
        spec: ModelSpec,
        limits: Callable[[], TokenLimits],
        fleet: Fleet,
        scores: ScoreCache | None = None,
        swaps: Swaps | None = None,
    ) -> "Target":
        """Reads the tokenizer. `limits` is called for each request, from any thread."""
        sharing = ScoreSharingFleet(fleet, scores) if settings.enable_prefix_caching else fleet
        return cls(ServedModel(settings, spec, limits, swaps), sharing, swaps)


class Failure(NamedTuple):
    model: str
    message: str


class Catalog:
    """The models of a server. Any thread may read it. Its owner replaces its fields whole."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self.targets = targets  # where several have a name, the first gets the requests
        self.failures: Mapping[str, Failure] = {}  # by each name without a target; "" is no name

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for it in self.targets for name in it.model.names))

    def adapters(self) -> dict[str, Target]:
        """Their names, each with its base model's target. Lists folders, so call it on a thread."""
        found: dict[str, Target] = {}
        for target in self.targets:
            found |= {name: target for name in target.model.adapters.names() if name not in found}
        names = self.names
        return {name: target for name, target in found.items() if name not in names}

    def may_be_adapter(self, name: str) -> bool:
        """If so, resolving it may read or download files."""
        has_adapters = any(it.model.adapters.is_configured for it in self.targets)
        return has_adapters and not any(name in it.model.names for it in self.targets)

    def forget_texts(self, tenant: str) -> None:
        for target in self.targets:
            target.model.tokenizer.cache.forget(tenant)

    def resolve(
        self, name: object, outcome: Outcome | None = None, *, with_adapters: bool = True
    ) -> Target:
        """A request without a name gets the first model. One for an adapter may read its files.

        `outcome` is told the model, even one that cannot start.
        """
        failure = self.failures.get(str(name or ""))
        if failure:
            if outcome:
                outcome.model = failure.model
            raise UnavailableError(failure.message)
        target = self._find(name, self.targets if with_adapters else ())
        if outcome:
            outcome.model = target.model.names[0]
        return target

    def _find(self, name: object, bases: Sequence[Target]) -> Target:
        """`bases` are those whose adapters count."""
        for target in self.targets:
            if not name or name in target.model.names:
                return target
        for target in bases:
            if isinstance(name, str) and (adapter := target.model.adapters.find(name)):
                return replace(target, model=target.model.with_adapter(adapter))
        known = list(dict.fromkeys(repr(target.model.name) for target in self.targets))
        noun = "model" if len(known) == 1 else "models"
        message = f"This server has the {noun} {', '.join(known)}, not {name!r}."
        if any(target.model.adapters.is_configured for target in bases):
            message += " /v1/models lists its adapters."
        raise ApiError(404, message, param="model", code="model_not_found")
