"""One choice of a response, in whichever endpoint's shape."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from warmkv.engine.frontend.answer import Answer, Piece
from warmkv.engine.frontend.tokenizer import Tokenizer
from warmkv.engine.scheduler.request import Request

Json = dict[str, Any]

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Choice(ABC):
    """Either `chunk` is called for each piece, or `whole` once for them all."""

    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    whole_object: ClassVar[str]

    def __init__(self, index: int, request: Request, answer: Answer, tokenizer: Tokenizer) -> None:
        self.index = index
        self.request = request
        self.answer = answer
        self.finish_reason: str | None = None  # as the client was told
        self._tokenizer = tokenizer
        self._is_first = True

    @abstractmethod
    def chunk(self, piece: Piece) -> Json | None:
        """None when there is nothing to say, but never for the first piece or the last."""

    @abstractmethod
    def whole(self, piece: Piece) -> Json: ...

    def _entry(self, key: str, value: Any, logprobs: Json | None) -> Json:
        self._is_first = False
        return {
            "index": self.index,
            key: value,
            "logprobs": logprobs,
            "finish_reason": self.finish_reason,
        }
