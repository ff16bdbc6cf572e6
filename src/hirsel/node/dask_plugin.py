"""This module holds the Dask worker plugin that ties an agent to one worker's life."""

from __future__ import annotations

import asyncio
import logging
import time

from distributed import Worker, WorkerPlugin

from hirsel.node.agent import Agent
from hirsel.transport.link import open_link

logger = logging.getLogger(__name__)


class AgentPlugin(WorkerPlugin):
    """This plugin runs the agent for as long as its Dask worker lives."""

    name = "hirsel-agent"

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self.work: asyncio.Task[None] | None = None
        """This task ends when this worker is of no more use."""

    def setup(self, worker: Worker) -> None:
        self.work = asyncio.create_task(self._work(worker))

    async def teardown(self, worker: Worker) -> None:
        if self.work is not None:
            self.work.cancel()
            await asyncio.gather(self.work, return_exceptions=True)

    async def _work(self, worker: Worker) -> None:
        await worker
        while True:
            began = time.monotonic()
            await self._agent.serve(await open_link(worker))
            if not self._agent.info.local:  # the worker's own connections are as doubtful as the link was
                return
            await asyncio.sleep(max(0.0, began + 0.5 - time.monotonic()))
