"""uvicorn's HTTP/1.1 protocol with limits on what a connection may send before any ASGI code runs."""

import asyncio
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ray_persona.runtime.serve.messages import EncodedResponse, build_error_response

MAX_HEADER_BYTES = 64 << 10  # of the request line and all headers; also of a chunked body's trailers
HEADER_TIMEOUT_SECONDS = 30
MAX_PIPELINED_REQUESTS = 128

_HEADERS_TOO_LARGE = build_error_response(
    431, f"The request line and headers are over {MAX_HEADER_BYTES >> 10} KiB. Send fewer or shorter headers."
)
_HEADER_TIMEOUT = build_error_response(
    408, f"The headers did not arrive within {HEADER_TIMEOUT_SECONDS} seconds. Send the request again."
)


class BoundedHttpProtocol(HttpToolsProtocol):
    """Closes a connection that exceeds a limit.

    The timeout runs while no response is pending, from the connection's start or from the first byte after a
    response. It therefore also ends the upload of a body whose request has already been rejected.
    """

    _header_byte_count = 0
    _is_reading_headers = False
    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_header_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        # httptools buffers an incomplete header without any callback, so the input is counted instead.
        remaining = memoryview(data)
        while remaining:
            size = min(len(remaining), MAX_HEADER_BYTES - self._header_byte_count)
            self._header_byte_count += size
            super().data_received(remaining[:size])
            remaining = remaining[size:]
            if self._header_byte_count >= MAX_HEADER_BYTES:
                self._close_connection(_HEADERS_TOO_LARGE)
            elif len(self.pipeline) > MAX_PIPELINED_REQUESTS:
                self._close_connection(None)
            if self.transport.is_closing() or self.transport.get_protocol() is not self:
                return  # a limit, a parse error, or an upgrade to WebSocket
        self._start_header_timer()

    def on_message_begin(self) -> None:
        self._is_reading_headers = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_byte_count, self._is_reading_headers = 0, False
        self._cancel_header_timer()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_byte_count = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_byte_count = 0
        super().on_message_complete()

    def _is_response_pending(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _start_header_timer(self) -> None:
        if self._header_timer is None and not self._is_response_pending():
            self._header_timer = self.loop.call_later(
                HEADER_TIMEOUT_SECONDS, self._close_connection, _HEADER_TIMEOUT
            )

    def _cancel_header_timer(self) -> None:
        if self._header_timer is not None:
            self._header_timer.cancel()
            self._header_timer = None

    def _close_connection(self, response: EncodedResponse | None) -> None:
        """Send `response` only if the client would match it to the request whose headers are incomplete."""
        if self.transport.is_closing():
            return
        if response and self._is_reading_headers and not self._is_response_pending():
            head = (
                f"HTTP/1.1 {response.status} {HTTPStatus(response.status).phrase}\r\n"
                f"content-type: application/json\r\ncontent-length: {len(response.body)}\r\n"
                "connection: close\r\n\r\n"
            )
            self.transport.write(head.encode() + response.body)
        self.transport.close()
