"""One short file for each family, which maps its config and its tensors' names onto `ModelSpec`."""

from warmkv.engine.models.families import (
    gemma,
    glm,
    gpt_oss,
    granite,
    llama,
    mistral,
    olmo,
    phi,
    qwen,
)
from warmkv.engine.models.families.family import Family

FAMILIES: dict[str, Family] = {
    model_type: family
    for module in (llama, mistral, qwen, granite, gemma, phi, olmo, glm, gpt_oss)
    for model_type, family in module.FAMILIES.items()
}

# Multimodal checkpoints, whose `text_config` is loaded: their architecture, and its usual type.
WRAPPERS = {
    "gemma3": ("Gemma3ForConditionalGeneration", "gemma3_text"),
    "mistral3": ("Mistral3ForConditionalGeneration", "mistral"),
}
