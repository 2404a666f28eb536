"""Bounds the bytes of uploads in memory, however many workers finish at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_BYTES = 64 * 2**20
_ALWAYS_ALLOWED = 2  # so that one upload arrives while another is being added


class UploadBudget:
    def __init__(self, least_uploads: int = _ALWAYS_ALLOWED) -> None:
        self._least_uploads = least_uploads
        self._sizes: list[int] = []
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def room_for(self, size: int) -> AsyncIterator[None]:
        async with self._turn:
            while len(self._sizes) >= self._least_uploads and sum(self._sizes) + size > _BYTES:
                self._freed.clear()
                await self._freed.wait()
            self._sizes.append(size)
        try:
            yield
        finally:
            self._sizes.remove(size)
            self._freed.set()
