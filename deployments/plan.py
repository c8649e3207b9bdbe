"""What the builder has decided, which every ingress and replica follows. Imports no Ray."""

import base64
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from warmkv.deployments.settings import ServerSettings
from warmkv.deployments.versions import code_version
from warmkv.engine.models.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class ModelPlan:
    deployment: str  # the name of the Serve deployment that has its replicas
    settings: ServerSettings  # with the defaults resolved
    spec: ModelSpec
    reservation: dict[str, float]  # Ray's actor options, for each replica
    model_version: str  # replicas with equal ones can take over each other's requests
    engine_version: str  # replicas with another are replaced
    api_version: str  # an ingress loads the tokenizer and template again when this changes
    lifetime: str = ""  # the same for as long as the deployment exists; swaps last that long

    @property
    def name(self) -> str:
        return self.settings.model_name


@dataclass(frozen=True, kw_only=True)
class Plan:
    settings: ServerSettings  # as they were given
    models: tuple[ModelPlan, ...]
    # By model name, why it cannot be served as configured. It may go on under an earlier plan.
    failures: Mapping[str, str] = field(default_factory=dict)
    # Earlier model versions that still had replicas, for an ingress that starts before they leave.
    outgoing: tuple[ModelPlan, ...] = ()

    def to_user_config(self) -> dict[str, str]:
        """Serve passes only JSON to a running replica."""
        return {"code": code_version(), "plan": base64.b64encode(pickle.dumps(self)).decode()}

    @staticmethod
    def from_user_config(config: Any) -> "Plan | None":
        """None unless this same code wrote it."""
        if not isinstance(config, dict) or config.get("code") != code_version():
            return None
        plan: Plan = pickle.loads(base64.b64decode(config["plan"]))
        return plan
