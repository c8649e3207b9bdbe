"""One short file for each family, which maps its config and its tensors' names onto `ModelSpec`."""

from warmkv.engine.models.families import (
    gemma,
    gemma4,
    glm,
    gpt_oss,
    granite,
    llama,
    mistral,
    olmo,
    phi,
    qwen,
    qwen_hybrid,
)
from warmkv.engine.models.families.family import Family

FAMILIES: dict[str, Family] = {
    model_type: family
    for module in (
        llama,
        mistral,
        qwen,
        qwen_hybrid,
        granite,
        gemma,
        gemma4,
        phi,
        olmo,
        glm,
        gpt_oss,
    )
    for model_type, family in module.FAMILIES.items()
}

# Multimodal checkpoints, whose `text_config` is loaded: their architecture, and its usual type.
WRAPPERS = {
    "gemma3": ("Gemma3ForConditionalGeneration", "gemma3_text"),
    "gemma4": ("Gemma4ForConditionalGeneration", "gemma4_text"),
    "gemma4_unified": ("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text"),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
    "mistral3": ("Mistral3ForConditionalGeneration", "mistral"),
}
