"""Settings of the HTTP API. Settings are logged and copied about, so no key is ever one."""

from dataclasses import dataclass

from warmkv.engine.errors import StartupError
from warmkv.engine.settings import EngineSettings, Texts, setting

API_KEYS_VARIABLE = "WARMKV_API_KEYS"
PLAIN_KEYS_VARIABLE = "WARMKV_API_KEY"  # keys without a tenant, with spaces in between
# Prompts times `n`. Each choice is a stream of its own, and a request opens all of its at once.
MAX_STREAMS_PER_REQUEST = 256


@dataclass(frozen=True, kw_only=True)
class ApiSettings(EngineSettings):
    served_model_name: str | None = setting(
        None, "The name by which clients ask for the model. Default: the value of model."
    )
    model_aliases: Texts | None = setting(None, "Other names by which clients may ask for it.")
    api_keys_file: str | None = setting(
        None,
        f"A file with one tenant:key a line. The variable {API_KEYS_VARIABLE} takes the same "
        "pairs, separated by commas. Without either, no key is asked for.",
    )
    allowed_origins: Texts | None = setting(
        None, "Origins whose web pages may call the server, or * for all. Default: none."
    )
    allow_credentials: bool = setting(False, "Let those pages send cookies and HTTP logins.")
    root_path: str | None = setting(
        None, "The path under which a proxy offers the server. Requests may begin with it or not."
    )
    response_store_mb: float = setting(
        256.0,
        "Memory for the responses that /v1/responses keeps. 0 keeps none.",
        at_least=0,
        at_most=1e6,
    )
    response_store_ttl_s: float = setting(
        86400.0, "Seconds for which a response is kept.", at_least=0.001, at_most=1e9
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.lora_modules or ():
            if name in self.model_names:
                raise StartupError(f"{name!r} is the name of both an adapter and its model.")

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def model_names(self) -> list[str]:
        return list(dict.fromkeys([self.model_name, *(self.model_aliases or ())]))

    @property
    def configured_names(self) -> list[str]:
        """The model's and its adapters', but for those in `lora_dir`."""
        return [*self.model_names, *(self.lora_modules or ())]

    @property
    def max_streams_per_request(self) -> int:
        return MAX_STREAMS_PER_REQUEST
