"""Turns the settings into a plan, given the cluster and the plan before. Imports no Ray."""

import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from warmkv.deployments import versions
from warmkv.deployments.imports import read_spec_without_torch, without_torch
from warmkv.deployments.plan import ModelPlan, Plan
from warmkv.deployments.resources import Node, divide, may_keep
from warmkv.deployments.settings import ServerSettings
from warmkv.engine.adapters.catalog import AdapterCatalog
from warmkv.engine.defaults import FlashProbe
from warmkv.engine.errors import StartupError
from warmkv.engine.models.spec import ModelSpec

logger = logging.getLogger(__name__)

ENGINE = "Engine"  # the deployment of a lone model, and the start of the others' names
MAX_SLUG_CHARS = 48

Specs = Mapping[str, ModelSpec | StartupError]  # by model name


def read_specs(settings: ServerSettings, *, tries_text: bool = False) -> Specs:
    """Raises only if no model can be read.

    An ingress would find a faulty tokenizer, template or generation config too late to save the
    old replicas. With `tries_text`, those are loaded here too.
    """
    specs: dict[str, ModelSpec | StartupError] = {}
    for model in settings.each_model():
        try:
            specs[model.model_name] = spec = read_spec_without_torch(model)
            AdapterCatalog(model, spec).check()
            if tries_text:
                _try_text(model, spec)
        except Exception as error:
            specs[model.model_name] = as_startup_error(error)
    if not any(isinstance(spec, ModelSpec) for spec in specs.values()):
        raise none_can_start({name: str(error) for name, error in specs.items()})
    return specs


def make_plan(
    settings: ServerSettings,
    specs: Specs,
    nodes: Sequence[Node],
    probe: FlashProbe,
    earlier: Plan | None,
) -> Plan:
    """A model that cannot be planned keeps its earlier plan, or is left out. Raises if all are.

    It keeps its share of the cluster too, so that mending it changes nothing for the others.
    """
    models, failures, each = [], {}, settings.each_model()
    before = {model.name: model for model in earlier.models} if earlier else {}
    for model, deployment in zip(each, _deployments(each, before), strict=True):
        name, others = model.model_name, [other for other in each if other is not model]
        try:
            if isinstance(spec := specs[name], StartupError):
                raise spec
            planned = _plan_model(deployment, spec, *divide(model, spec, nodes, probe, others))
            models.append(_sparing_replicas(planned, before.get(name), nodes))
        except StartupError as error:
            failures[name] = str(error)
            models += [before[name]] if name in before else []
    if len(failures) == len(each):
        raise none_can_start(failures)
    for name, cause in failures.items():
        logger.error("Model %r cannot start as configured. %s", name, cause)
    return Plan(settings=settings, models=tuple(models), failures=failures)


def as_startup_error(error: Exception) -> StartupError:
    """Libraries raise almost anything for a model's files, and that must stop no other model."""
    if isinstance(error, StartupError):
        return error
    logger.error("A model could not be read.", exc_info=error)
    return StartupError(f"{type(error).__name__}: {' '.join(str(error).split())}")


def none_can_start(causes: Mapping[str, str]) -> StartupError:
    named = (f"{name}: {cause}" for name, cause in causes.items())
    return StartupError(" ".join(named if len(causes) > 1 else causes.values()))


def _try_text(settings: ServerSettings, spec: ModelSpec) -> None:
    with without_torch():
        from warmkv.engine.frontend.chat_template import ChatTemplate
        from warmkv.engine.frontend.requests import sampling_defaults
        from warmkv.engine.frontend.tokenizer import Tokenizer

    sampling_defaults(spec)
    ChatTemplate(Tokenizer(spec), settings)


def _plan_model(
    deployment: str, spec: ModelSpec, settings: ServerSettings, reservation: dict[str, float]
) -> ModelPlan:
    model_version = versions.model_version(settings, spec)
    engine_version = versions.engine_version(settings, spec, model_version)
    return ModelPlan(
        deployment=deployment,
        settings=settings,
        spec=spec,
        reservation=reservation,
        model_version=model_version,
        engine_version=engine_version,
        api_version=versions.api_version(settings, engine_version),
    )


def _sparing_replicas(new: ModelPlan, old: ModelPlan | None, nodes: Sequence[Node]) -> ModelPlan:
    """Serve would replace the replicas for no other reason than a changed reservation."""
    is_same_engine = old and old.engine_version == new.engine_version
    if old and is_same_engine and may_keep(old.reservation, new.reservation, nodes):
        return replace(new, reservation=old.reservation)
    return new


def _deployments(models: Sequence[ServerSettings], before: Mapping[str, ModelPlan]) -> list[str]:
    """A model keeps its deployment, and a lone one takes over from a lone one of any name."""
    if len(models) == 1 and len(before) <= 1:
        return [model.deployment for model in before.values()] or [ENGINE]
    chosen = {name: model.deployment for name, model in before.items()}
    for name in (model.model_name for model in models if model.model_name not in before):
        slug = "-".join([ENGINE, *re.findall(r"[A-Za-z0-9_.]+", name[-MAX_SLUG_CHARS:])])
        candidates = itertools.chain([slug], (f"{slug}-{n}" for n in itertools.count(2)))
        chosen[name] = next(it for it in candidates if it not in chosen.values())
    return [chosen[model.model_name] for model in models]
