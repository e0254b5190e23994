"""The requests and responses that the ingress exchanges with a replica."""

from typing import NamedTuple

import orjson
from starlette.responses import Response

# The models' tokenizers differ, so token counts are estimated from the length of the text.
CHARACTERS_PER_TOKEN = 4
TOKENS_PER_POST = 2

_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": 'Basic realm="ray-persona"'},  # makes a browser prompt for the key at /docs
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


class InferenceRequest(NamedTuple):
    """The posts of one HTTP request."""

    texts: list[str | None]
    user_id: str | None = None
    post_ids: list[str | None] | None = None  # parallel to `texts`; None if no post has an id
    model_names: tuple[str, ...] | None = None  # None selects all that the endpoint serves

    def get_id_field(self, index: int) -> dict[str, str]:
        """Return the `id` field that a response echoes for the post at `index`, if it has one."""
        post_id = self.post_ids[index] if self.post_ids else None
        return {} if post_id is None else {"id": post_id}

    def estimate_token_count(self) -> int:
        """Estimate the number of tokens in `texts` without tokenizing them."""
        character_count = sum(map(len, filter(None, self.texts)))
        return character_count // CHARACTERS_PER_TOKEN + TOKENS_PER_POST * len(self.texts)


class EncodedResponse(NamedTuple):
    """An HTTP status code and a body that is already encoded as JSON."""

    status: int
    body: bytes

    def to_http_response(self) -> Response:
        """Convert to a Starlette response with the headers that the status code requires."""
        return Response(self.body, self.status, _HEADERS_BY_STATUS.get(self.status), "application/json")


def build_error_response(status: int, detail: str) -> EncodedResponse:
    """Build a response whose body is `{"detail": detail}`."""
    return EncodedResponse(status, orjson.dumps({"detail": detail}))


OVERLOADED = build_error_response(429, "The server is overloaded. Retry after the delay in Retry-After.")
