"""Reads a checkpoint's config into a `ModelSpec`, and refuses what the decoder cannot run."""

from transformers import AutoConfig, GenerationConfig

from warmkv.engine.errors import StartupError
from warmkv.engine.model.checkpoint import Checkpoint
from warmkv.engine.model.spec import ModelSpec
from warmkv.engine.settings import EngineSettings


def read_spec(settings: EngineSettings) -> ModelSpec:
    checkpoint = Checkpoint.find(settings.model, settings.revision)
    folder = checkpoint.folder()
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if config.model_type != "llama":
        raise StartupError(f"Architecture {config.model_type!r} is not supported.")
    generation = GenerationConfig.from_model_config(config)
    if (folder / "generation_config.json").exists():
        generation = GenerationConfig.from_pretrained(folder)
    end_tokens = generation.eos_token_id
    return ModelSpec(
        checkpoint=checkpoint,
        dtype=str(config.dtype).removeprefix("torch."),
        vocab_size=config.vocab_size,
        context_limit=config.max_position_embeddings,
        end_tokens=frozenset([end_tokens] if isinstance(end_tokens, int) else end_tokens or ()),
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        query_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        norm_epsilon=config.rms_norm_eps,
        rope_theta=config.rope_parameters["rope_theta"],
        tied_embeddings=config.tie_word_embeddings,
    )
