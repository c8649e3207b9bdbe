"""Reads a checkpoint's config into a `ModelSpec`, and refuses what the decoder cannot run."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from warmkv.engine.errors import StartupError, SwapError
from warmkv.engine.models.checkpoint import Checkpoint, read_json
from warmkv.engine.models.families import FAMILIES, WRAPPERS
from warmkv.engine.models.families.family import RECURRENT, Family
from warmkv.engine.models.options import require, unsupported
from warmkv.engine.models.rope import Scaling, read_scaling
from warmkv.engine.models.spec import ModelSpec, Packing
from warmkv.engine.settings import EngineSettings
from warmkv.kernels.dimensions import Heads

# Options that alter the forward pass, with the values at which it is ours. Relatives of these
# families are published under the same `model_type`, with such options added. A family lists those
# that it implements.
_OFF: tuple[Any, ...] = (None, False, {}, [])
_OPTIONS: dict[str, tuple[Any, ...]] = {
    "hidden_act": (None, "silu", "swish"),
    "is_causal": (None, True),
    "position_embedding_type": (None, "rope"),
    **dict.fromkeys(["dtype", "torch_dtype"], (None, "bfloat16", "float16", "float32")),
    **dict.fromkeys(["rotary_pct", "logit_scale", "logits_scaling"], (None, 1)),
    **dict.fromkeys(["embedding_multiplier", "residual_multiplier", "scale_emb"], (None, 1)),
    **dict.fromkeys(["attention_multiplier", "query_pre_attn_scalar", "scale_depth"], _OFF),
    **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"], _OFF),
    **dict.fromkeys(["alibi", "no_rope_layers", "rope_interleaved", "use_mrope"], _OFF),
    **dict.fromkeys(["attention_chunk_size", "dual_chunk_attention_config"], _OFF),
    **dict.fromkeys(["interleaved_sliding_window", "sliding_window_pattern"], _OFF),
    **dict.fromkeys(["num_experts", "num_local_experts", "per_layer_config"], _OFF),
    **dict.fromkeys(["compression_config", "quantization", "use_bidirectional_attention"], _OFF),
    **dict.fromkeys(["attention_bias", "mlp_bias", "sliding_window"], _OFF),
    **dict.fromkeys(["qk_norm", "use_qk_norm", "qk_layernorm"], _OFF),
    "partial_rotary_factor": (None, 1),
}
_LAYER_TYPES = ("full_attention", "sliding_attention")
_INHERITED = ("eos_token_id", "quantization_config")
_SIZES = (
    "vocab_size",
    "max_position_embeddings",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
)


def read_spec(settings: EngineSettings) -> ModelSpec:
    spec = _read(Checkpoint.find(settings.model, settings.revision), settings.max_model_len)
    if settings.draft_model is None or settings.enable_speculation is False:
        return spec
    try:
        draft = _read(Checkpoint.find(settings.draft_model), settings.max_model_len)
    except StartupError as error:
        raise StartupError(f"Setting 'draft_model': {error}") from error
    _check_vocabularies(spec.checkpoint, draft.checkpoint)
    return replace(spec, draft=draft)


def find_successor(
    spec: ModelSpec, name: str, revision: str | None, max_length: int | None
) -> Checkpoint:
    """A checkpoint whose weights may be swapped in for those of `spec`, to judge by its config."""
    try:
        found = _read(Checkpoint.find(name, revision, latest=True), max_length)
    except (StartupError, OSError) as error:
        raise SwapError(str(error)) from error
    # The end tokens stay, like the tokenizer. The dtype matters only if it shows in the layout.
    like = replace(found, checkpoint=spec.checkpoint, dtype=spec.dtype, end_tokens=spec.end_tokens)
    if like != spec:
        names = (it.name for it in fields(spec) if it.compare)
        differing = ", ".join(it for it in names if getattr(like, it) != getattr(spec, it))
        raise SwapError(f"The config of {name!r} differs from the loaded one in: {differing}.")
    return found.checkpoint


def _check_vocabularies(target: Checkpoint, draft: Checkpoint) -> None:
    """Added tokens may differ, as between a base model and its chat tune. They are few."""
    ours, theirs = (
        read_json(it.folder() / "tokenizer.json").get("model", {}).get("vocab")
        for it in (target, draft)
    )
    if ours != theirs:
        raise StartupError(
            f"The draft model {draft.name!r} has another vocabulary than {target.name!r}. "
            "Choose a smaller model of the same family."
        )


def _read(checkpoint: Checkpoint, max_length: int | None) -> ModelSpec:
    path = checkpoint.folder() / "config.json"
    if not path.exists():
        raise StartupError(f"Model {checkpoint.name!r} has no config.json.")
    try:
        return _describe(checkpoint, path, max_length)
    except StartupError:
        raise
    except KeyError as error:
        raise StartupError(f"{path} lacks an entry: {error}") from error
    except Exception as error:  # a malformed value can raise almost anything in transformers
        raise StartupError(f"{path} is not valid: {' '.join(str(error).split())}") from error


def _describe(checkpoint: Checkpoint, path: Path, max_length: int | None) -> ModelSpec:
    whole = read_json(path)
    text = _language_model(whole)
    family = _family(text)
    _check_options(written := family.modernize(text), family)
    # transformers fills in each family's defaults and brings old spellings up to date.
    config = AutoConfig.for_model(**written)
    windowed_layers = _windowed_layers(config, family)
    full_heads, heads = _heads_by_layer_type(config, windowed_layers)
    rope, windowed_rope = (
        _rope(config, family, kind, its.size, max_length)
        for kind, its in zip(_LAYER_TYPES, (full_heads, heads), strict=True)
    )
    spec = ModelSpec(
        checkpoint=checkpoint,
        dtype=_dtype(config, family),
        vocab_size=config.vocab_size,
        context_limit=rope.context_limit,
        end_tokens=_end_tokens(config, path.parent),
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        query_heads=heads.query,
        kv_heads=heads.kv,
        head_size=heads.size,
        full_heads=None if full_heads == heads else full_heads,
        norm_epsilon=config.rms_norm_eps,
        rope=rope.rope,
        tied_embeddings=config.tie_word_embeddings,
        packing=_packing(written.get("quantization_config")),
        is_multimodal=text is not whole,
        window=getattr(config, "sliding_window", None),
        windowed_layers=windowed_layers,
        windowed_rope=windowed_rope.rope,
    )
    spec = replace(spec, **family.describe(config))
    _check_packing(spec)
    return spec


def _check_packing(spec: ModelSpec) -> None:
    if spec.experts and spec.packing and spec.packing.reorders_inputs:
        raise StartupError(
            "The model's experts are quantized with activation order (desc_act or actorder), "
            "which is supported in dense models only."
        )
    if spec.packing and spec.packing.layout == "mxfp4" and not spec.interleaves_gate_up:
        raise StartupError("The model's weights are in MXFP4, which is supported in gpt-oss only.")


def _language_model(whole: dict[str, Any]) -> dict[str, Any]:
    """Of a multimodal config, its text part with what that inherits. Otherwise the config."""
    if whole.get("model_type") not in WRAPPERS:
        return whole
    architecture, usual_type = WRAPPERS[whole["model_type"]]
    require(whole, {"architectures": (None, [architecture])})
    # The outer values win: a text part that was saved in full holds its class's defaults.
    inherited = {key: whole[key] for key in _INHERITED if whole.get(key) is not None}
    text = whole["text_config"]
    dtypes = (part.get(key) for part in (text, whole) for key in ("dtype", "torch_dtype"))
    inherited["dtype"] = next(filter(None, dtypes), None)
    written: dict[str, Any] = {"model_type": usual_type} | text | inherited
    if written["model_type"] not in FAMILIES:
        raise unsupported("text_config.model_type", written["model_type"], f'"{usual_type}"')
    if written["model_type"] == "gemma3_text":  # its published configs leave these to transformers
        defaults = AutoConfig.for_model("gemma3_text")
        written = {option: getattr(defaults, option) for option in _SIZES} | written
    return written


def _family(written: dict[str, Any]) -> Family:
    model_type: str = written.get("model_type", "")
    named = written.get("architectures") or []
    supported = [family.architecture for family in FAMILIES.values()]
    if model_type not in FAMILIES or not set(named) <= set(supported):
        supported += [architecture for architecture, _ in WRAPPERS.values()]
        raise StartupError(
            f"Architecture {', '.join(map(str, named)) or 'unnamed'} (model_type {model_type!r}) "
            f"is not supported. Supported: {', '.join(supported)}."
        )
    code = (written.get("auto_map") or {}).get("AutoModelForCausalLM")
    if code and "auto_map" not in FAMILIES[model_type].reads:
        raise StartupError(
            f"The model's config sets auto_map to code of its own ({code!r}), which is never run."
        )
    return FAMILIES[model_type]


def _check_options(written: dict[str, Any], family: Family) -> None:
    unread = {option: values for option, values in _OPTIONS.items() if option not in family.reads}
    require(written, unread | dict(family.requires))
    # transformers' defaults for these describe some other model, so they must be written.
    for option in _SIZES:
        if type(written.get(option)) is not int or written[option] < 1:
            raise unsupported(option, written.get(option), "a positive whole number")


def _rope(
    config: PreTrainedConfig,
    family: Family,
    layer_type: str,
    head_size: int,
    max_length: int | None,
) -> Scaling:
    parameters = config.rope_parameters.get(layer_type, config.rope_parameters)
    if parameters.get("rope_type") == "proportional":
        if "proportional" not in family.reads:
            raise unsupported("rope_type", "proportional")
    elif "partial_rotary_factor" not in family.reads:
        require(parameters, {"partial_rotary_factor": (None, 1)})
    return read_scaling(parameters, head_size, config.max_position_embeddings, max_length)


def _dtype(config: PreTrainedConfig, family: Family) -> str:
    """AWQ and GPTQ exports say float16, also for a model that was trained in bfloat16."""
    dtype = str(config.dtype or "float32").removeprefix("torch.")
    return "bfloat16" if dtype == "float16" and family.outgrows_float16 else dtype


def _heads_by_layer_type(config: PreTrainedConfig, windowed: frozenset[int]) -> tuple[Heads, Heads]:
    """Of the layers without a window, and of those with one."""
    if not config.is_heterogeneous:
        return _heads(config), _heads(config)
    if varying := set(config.per_layer_attributes or ()) - {"head_dim", "num_key_value_heads"}:
        raise unsupported("per_layer_config", sorted(varying), "head_dim, num_key_value_heads")
    found: tuple[set[Heads], set[Heads]] = set(), set()
    for layer in range(config.num_hidden_layers):
        found[layer in windowed].add(_heads(config.per_layer_config[layer]))
    if max(map(len, found)) > 1:
        raise StartupError("The model's per_layer_config gives layers of one type unlike heads.")
    return min(found[0] or found[1]), min(found[1] or found[0])


def _heads(config: PreTrainedConfig) -> Heads:
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if kv_heads < 1 or heads % kv_heads:
        raise unsupported("num_key_value_heads", kv_heads, f"a divisor of the {heads} heads")
    size: int = getattr(config, "head_dim", None) or config.hidden_size // heads
    if size < 2 or size % 2:
        raise unsupported("head_dim", size, "an even number")
    return Heads(heads, kv_heads, size)


def _packing(quantization: dict[str, Any] | None) -> Packing | None:
    if not quantization:
        return None
    from warmkv.engine.models.formats import read_packing  # imports torch

    return read_packing(quantization)


def _windowed_layers(config: PreTrainedConfig, family: Family) -> frozenset[int]:
    window = getattr(config, "sliding_window", None)
    everywhere = "full_attention" if window is None else "sliding_attention"
    kinds = getattr(config, "layer_types", None) or [everywhere] * config.num_hidden_layers
    allowed = (*_LAYER_TYPES, RECURRENT) if RECURRENT in family.reads else _LAYER_TYPES
    for kind in kinds:
        require({"layer_types": kind}, {"layer_types": allowed})
    layers = frozenset(index for index, kind in enumerate(kinds) if kind == "sliding_attention")
    if layers and not (window and window > 0):
        raise unsupported("sliding_window", window, "a positive number, as some layers slide")
    return layers


def _end_tokens(config: PreTrainedConfig, folder: Path) -> frozenset[int]:
    path = folder / "generation_config.json"
    tokens = read_json(path).get("eos_token_id") if path.exists() else None
    tokens = config.eos_token_id if tokens is None else tokens
    tokens = [] if tokens is None else tokens if isinstance(tokens, list) else [tokens]
    if any(type(token) is not int for token in tokens):
        raise StartupError(f"eos_token_id in {path} must be token ids, not {tokens}.")
    tokens = tokens + _tokenizers_end_tokens(folder)
    return frozenset(token for token in tokens if 0 <= token < config.vocab_size)


def _tokenizers_end_tokens(folder: Path) -> list[int]:
    """Many chat fine-tunes name the end of a turn only here, and keep their base's configs."""
    config, tokenizer = folder / "tokenizer_config.json", folder / "tokenizer.json"
    if not (config.exists() and tokenizer.exists()):
        return []
    named = read_json(config).get("eos_token")
    text = named.get("content") if isinstance(named, dict) else named
    added = read_json(tokenizer).get("added_tokens", [])
    return [token["id"] for token in added if token["content"] == text]
