"""Times streamed completions against any OpenAI-compatible server."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import aiohttp
import msgspec

from baton.core._errors import BatonError
from baton.stress._figures import Timing

_SILENCE_TIMEOUT_S = 300


@dataclass(frozen=True)
class Client:
    session: aiohttp.ClientSession
    url: str
    model: str

    async def stream(
        self, prompt: list[int], tokens: int, on_text: Callable[[str], bool | None] | None = None
    ) -> Timing:
        """Ask for exactly `tokens` greedy tokens. `on_text` sees each chunk, and hangs up by returning true."""
        timing = Timing(time.perf_counter(), len(prompt))
        body = {"model": self.model, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        try:
            async with self.session.post(f"{self.url}/v1/completions", json=body) as reply:
                timing.error = "The stream ended early." if reply.status == 200 else f"HTTP {reply.status}"
                async for line in reply.content:
                    event = msgspec.json.decode(line[5:]) if line.startswith(b"data: {") else {}
                    if event.get("choices"):
                        timing.token_times_s.append(time.perf_counter())
                        if on_text and on_text(event["choices"][0]["text"]):
                            timing.error = None
                            break
                    if (event.get("usage") or {}).get("completion_tokens") == tokens:
                        timing.error = None
        except (aiohttp.ClientError, TimeoutError) as error:
            timing.error = repr(error)
        return timing


@contextlib.asynccontextmanager
async def connect(url: str) -> AsyncIterator[Client]:
    """Use the first model that the server lists."""
    url = url.rstrip("/").removesuffix("/v1")
    timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=_SILENCE_TIMEOUT_S)
    # A connection for each request, since some servers close an idle one just as it is reused.
    async with aiohttp.ClientSession(
        timeout=timeout, connector=aiohttp.TCPConnector(limit=0, force_close=True)
    ) as session:
        try:
            async with session.get(f"{url}/v1/models", raise_for_status=True) as reply:
                model = (await reply.json())["data"][0]["id"]
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BatonError(f"No OpenAI-compatible server answers at {url}: {error}") from error
        yield Client(session, url, model)
