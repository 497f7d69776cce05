"""Who may ask, and how much a request may send."""

import asyncio
import ipaddress
import secrets
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from fastapi import Request

from vkgemm.transformers._api.errors import ApiError

MOST_BODY_BYTES = 32 << 20
MOST_HELD_BYTES = 8 * MOST_BODY_BYTES  # of all the bodies that are being read or prepared
BODY_TIMEOUT_S = 120


class Access(NamedTuple):
    api_key: str | None = None
    hosts: Collection[str] = ()  # names beside localhost, or "*"
    origins: Collection[str] = ()

    def check_source(self, request: Request) -> None:
        """A page in a browser can reach localhost, by its own origin or by a name that it makes point here."""
        origin, host = request.headers.get("origin"), request.headers.get("host", "")
        if origin is not None and not {origin, "*"} & set(self.origins):
            raise ApiError("this Origin is not allowed; see --allow-origin", status=403)
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            if {name, "*"} & {"localhost", *map(str.lower, self.hosts)} or ipaddress.ip_address(name):
                return
        raise ApiError("this Host is not allowed; see --allow-host", status=403)

    def check_key(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), (self.api_key or "").encode())
        if self.api_key and not is_right:
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")


class Bodies:
    def __init__(self) -> None:
        self._held = 0

    @asynccontextmanager
    async def of(self, request: Request) -> AsyncIterator[bytes]:
        """The body counts against the limit for all until the block ends."""
        body = bytearray()
        try:
            _check_size(int(request.headers.get("content-length", 0)))
            try:
                await asyncio.wait_for(self._read(request, body), BODY_TIMEOUT_S)
            except TimeoutError:
                raise ApiError(f"the body did not come within {BODY_TIMEOUT_S} s", status=408) from None
            yield bytes(body)
        finally:
            self._held -= len(body)

    async def _read(self, request: Request, body: bytearray) -> None:
        async for part in request.stream():
            body += part
            self._held += len(part)
            _check_size(len(body))
            if self._held > MOST_HELD_BYTES:
                raise ApiError("too many large requests are coming in; try again later", status=429)


def _check_size(size: int) -> None:
    if size > MOST_BODY_BYTES:
        raise ApiError(f"a request's body may have at most {MOST_BODY_BYTES:,} bytes", status=413)
