"""Settings of the HTTP API. Settings are logged and copied about, so no key is ever one."""

from dataclasses import dataclass

from warmkv.engine.settings import EngineSettings, setting

API_KEYS_VARIABLE = "WARMKV_API_KEYS"
# Prompts times `n`. Each choice is a stream of its own, and a request opens all of its at once.
MAX_STREAMS_PER_REQUEST = 256


@dataclass(frozen=True, kw_only=True)
class ApiSettings(EngineSettings):
    served_model_name: str | None = setting(
        None, "The name by which clients ask for the model. Default: the value of model."
    )
    api_keys_file: str | None = setting(
        None,
        f"A file with one tenant:key a line. The variable {API_KEYS_VARIABLE} takes the same "
        "pairs, separated by commas. Without either, no key is asked for.",
    )

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def max_streams_per_request(self) -> int:
        return MAX_STREAMS_PER_REQUEST
