"""A choice in the shape of /v1/completions."""

from warmkv.deployments.api.choice import LOWEST_LOGPROB, Choice, Json
from warmkv.engine.frontend.answer import Answer, Piece, Utf8Decoder
from warmkv.engine.frontend.tokenizer import Tokenizer
from warmkv.engine.scheduler.request import Request, TokenLogprobs

Position = tuple[int, TokenLogprobs | None, int]  # token, its logprobs, its offset in the text


class CompletionChoice(Choice):
    id_prefix = "cmpl-"
    chunk_object = whole_object = "text_completion"

    def __init__(
        self, index: int, request: Request, answer: Answer, tokenizer: Tokenizer, echo: str | None
    ) -> None:
        super().__init__(index, request, answer, tokenizer)
        self._echo = echo or ""

    def chunk(self, piece: Piece) -> Json | None:
        if self._is_first or piece.text or piece.scored or piece.finish_reason:
            return self.whole(piece)
        return None

    def whole(self, piece: Piece) -> Json:
        self.finish_reason = piece.finish_reason
        text = self._echo + piece.text if self._is_first else piece.text
        wanted = self.request.params.logprobs is not None
        return self._entry("text", text, self._logprobs(piece) if wanted else None)

    def _logprobs(self, piece: Piece) -> Json:
        echoes = self._is_first and self.request.params.prompt_logprobs is not None
        positions = self._prompt_positions() if echoes else []
        positions += [(token, score, len(self._echo) + at) for token, score, at in piece.scored]
        return {
            "tokens": [self._tokenizer.label(token) for token, _, _ in positions],
            "token_logprobs": [score and score.logprob for _, score, _ in positions],
            "top_logprobs": [score and self._top(token, score) for token, score, _ in positions],
            "text_offset": [offset for _, _, offset in positions],
        }

    def _prompt_positions(self) -> list[Position]:
        positions: list[Position] = []
        decoder, offset, tokenizer = Utf8Decoder("replace"), 0, self._tokenizer
        scores = [None, *(self.answer.prompt_logprobs or ())]
        for token, score in zip(self.request.prompt, scores, strict=True):
            positions.append((token, score, offset))
            text = decoder.decode(tokenizer.token_bytes[token])
            # The tokenizer may have put a start token or a space before the text that is echoed.
            if self._echo.startswith(text, offset):
                offset += len(text)
            elif self._echo.startswith(text.removeprefix(" "), offset):
                offset += len(text) - 1
        return positions

    def _top(self, token: int, score: TokenLogprobs) -> dict[str, float]:
        """The alternatives, and the token itself even if it is none of them."""
        top: dict[str, float] = {}
        for other, logprob in (*score.top, (token, score.logprob)):
            top.setdefault(self._tokenizer.label(other), max(logprob, LOWEST_LOGPROB))
        return top
