"""ASGI middleware that checks the API key and the body limits before a request is parsed."""

import asyncio
import base64
import hmac
import os
from collections.abc import Collection

from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.config import HTTP_PROTOCOLS

from ray_persona.runtime.serve.messages import OVERLOADED, EncodedResponse, build_error_response
from ray_persona.runtime.serve.options import API_KEY_VARIABLE

MAX_BODY_BYTES = 16 << 20
MAX_BUFFERED_BYTES = 64 << 20  # summed over the bodies of all active requests
SMALL_BODY_BYTES = 64 << 10  # exempt from MAX_BUFFERED_BYTES, so large requests cannot starve small ones
BODY_TIMEOUT_SECONDS = 60
# The 3 bytes of `{},` take 70 once parsed. Brackets inside posts count too, so the limit is generous.
MAX_BRACKETS = 500_000

_UNAUTHORIZED = build_error_response(
    401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
)
_BODY_TOO_LARGE = build_error_response(
    413, f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send fewer posts per request."
)
_TOO_MANY_BRACKETS = build_error_response(
    413, f"The body has over {MAX_BRACKETS:,} objects and lists. Send fewer posts per request."
)
_BODY_TIMEOUT = build_error_response(
    408, f"The body did not arrive within {BODY_TIMEOUT_SECONDS} seconds. Send the request again."
)


def get_api_key() -> str | None:
    """Return the API key from the environment, stripped: a secret from a file often ends in a newline."""
    return os.environ.get(API_KEY_VARIABLE, "").strip() or None


def proxy_middleware() -> list[Middleware]:
    """Apply the key and the limits in Serve's proxy, as RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH."""
    # Serve has no setting for uvicorn's protocol class. It calls this function before it starts uvicorn.
    HTTP_PROTOCOLS["auto"] = "ray_persona.runtime.serve.protocol:BoundedHttpProtocol"
    return [Middleware(GateMiddleware, get_api_key(), public_paths=("/healthz", "/-/healthz"))]


class GateMiddleware:
    """Authenticates a request and buffers its body within the limits, then passes it to `app`."""

    def __init__(
        self, app: ASGIApp, api_key: str | None, public_paths: Collection[str] = ("/healthz",)
    ) -> None:
        self.app = app
        self._api_key = api_key and os.fsencode(api_key)
        self._public_paths = public_paths
        self._buffered_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        headers, body = dict(scope["headers"]), bytearray()
        content_length = int(headers.get(b"content-length", 0))
        # A body requires the key on every path. Otherwise any client could exhaust MAX_BUFFERED_BYTES.
        has_body = content_length > 0 or b"transfer-encoding" in headers
        requires_key = has_body or scope["path"] not in self._public_paths
        try:
            if requires_key and not self._is_authorized(headers.get(b"authorization", b"")):
                error: EncodedResponse | None = _UNAUTHORIZED
            elif content_length > MAX_BODY_BYTES:
                error = _BODY_TOO_LARGE
            else:
                error = await self._read_body(receive, body)
            handler = error.to_http_response() if error else self.app
            await handler(scope, _replay_body(body, receive), send)
        except ClientDisconnect:
            return None
        finally:
            self._buffered_bytes -= len(body)

    def _is_authorized(self, authorization: bytes) -> bool:
        if not self._api_key:
            return True
        scheme, _, credentials = authorization.partition(b" ")
        if scheme.lower() == b"basic":
            try:
                credentials = base64.b64decode(credentials).partition(b":")[2]
            except ValueError:
                return False
        return hmac.compare_digest(credentials.strip(), self._api_key)

    async def _read_body(self, receive: Receive, body: bytearray) -> EncodedResponse | None:
        """Append the request's body to `body`. Return an error response if it exceeds a limit."""
        try:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    chunk = message.get("body", b"")
                    body += chunk
                    self._buffered_bytes += len(chunk)
                    if len(body) > MAX_BODY_BYTES:
                        return _BODY_TOO_LARGE
                    if len(body) > SMALL_BODY_BYTES and self._buffered_bytes > MAX_BUFFERED_BYTES:
                        return OVERLOADED
                    if not message.get("more_body"):
                        bracket_count = body.count(b"{") + body.count(b"[")
                        return _TOO_MANY_BRACKETS if bracket_count > MAX_BRACKETS else None
        except TimeoutError:
            return _BODY_TIMEOUT
        raise ClientDisconnect


def _replay_body(body: bytearray, receive: Receive) -> Receive:
    """Return an ASGI `receive` that yields the buffered `body` once, and then delegates to `receive`."""
    unread = [body]

    async def receive_message() -> Message:
        return {"type": "http.request", "body": bytes(unread.pop())} if unread else await receive()

    return receive_message
