"""An OpenAI-compatible server, as the commands that test one see it."""

from dataclasses import dataclass
from typing import Any

import aiohttp


class TargetError(Exception):
    """The server did not give a whole, well-formed answer."""


@dataclass(frozen=True)
class Target:
    """A server's address, model and key."""

    url: str
    model: str | None = None
    api_key: str | None = None
    timeout_s: float = 600

    def route(self, path: str) -> str:
        base = self.url if "://" in self.url else f"http://{self.url}"
        return f"{base.rstrip('/').removesuffix('/v1')}/v1/{path}"

    def session(self) -> aiohttp.ClientSession:
        headers = {"Authorization": f"Bearer {self.api_key.strip()}"} if self.api_key else {}
        timeout = aiohttp.ClientTimeout(total=self.timeout_s)
        connector = aiohttp.TCPConnector(limit=0)
        return aiohttp.ClientSession(headers=headers, timeout=timeout, connector=connector)

    async def model_card(self, session: aiohttp.ClientSession) -> dict[str, Any]:
        """The named model's, or else the first. A name that is given need not be listed."""
        try:
            async with session.get(self.route("models"), raise_for_status=True) as response:
                cards = (await response.json(content_type=None))["data"]
            card = next(each for each in cards if self.model in (None, each["id"]))
            return {**card, "id": str(card["id"])}
        except (
            aiohttp.ClientError,
            TimeoutError,
            ValueError,
            LookupError,
            TypeError,
            StopIteration,
        ) as error:
            if self.model:
                return {"id": self.model}
            is_key = isinstance(error, aiohttp.ClientResponseError) and error.status == 401
            cause = (
                "the API key is missing or wrong; see --api-key" if is_key else str(error) or "it lists none"
            )
            raise TargetError(f"cannot read a model's name from {self.route('models')}: {cause}") from None
