"""The prefill role: computes prompts for the decode workers that pair with it. It never samples."""

import logging

from engine.core.scheduler import EngineOutput
from kv_connector.connector import KVConnector
from prefill_worker.prompt_sender import PromptSender
from protocol.kv_transfer.handoff import TransferRequest
from protocol.kv_transfer.holder_pairing import HolderPairing

log = logging.getLogger(__name__)


class PrefillRole:
    """Meets each handoff's grant with a PromptSender. It is a `WorkerRole`."""

    def __init__(self, connector: KVConnector) -> None:
        self._connector = connector
        self._holder = connector.holder
        self._holder.start_prompt = self._start

    def retire(self) -> None:
        """Its prompts end with their pairs."""

    def before_step(self) -> None:
        """It has nothing of its own to send."""

    def may_launch(self, now: float) -> bool:
        """Launching a long step takes tens of ms, so while the GPU has work a commit goes first."""
        prompts = (each for each in self._holder.senders() if isinstance(each, PromptSender))
        busy = self._connector.context.engine.newest_step
        return not (busy and any(each.computed for each in prompts))

    def advance(self, output: EngineOutput, now: float) -> None:
        if output.stepped or output.prefilled:
            self._holder.poll(now)

    def _start(self, pairing: HolderPairing, request: TransferRequest) -> PromptSender:
        sender = PromptSender(self._connector, pairing, request)
        log.info("request %s is granted by %s", request.trace_id, pairing.status.peer)
        self._connector.context.counters.grants += 1
        return sender
