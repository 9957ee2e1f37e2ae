"""Which of a batch's work the workers do, where that is decided while they run."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..files.header import USUAL_KINDS
from .decoding import DeviceDecoder, Trial
from .parcel import Ticket


@dataclass
class Routing:
    """What each ticket tells its worker. It lives in the training process.

    Attributes:
        device_kinds: The kinds of JPEG that the device decodes, from ``device_from`` on.
        device_from: A batch's number, which in the training loop is its iteration.
        trial: The batches whose JPEGs stay encoded before then, to try a decoder on.
        shares: Whether the model is on the CPU, so that a plan runs as quickly in a worker as here.
            Whoever has time to spare then runs it, and the pixels are the same.
        workers_are_ahead: Whether the last batch was ready before it was wanted.
    """

    device_kinds: frozenset[str] = frozenset()
    device_from: int = 0
    decoder: DeviceDecoder = field(default_factory=DeviceDecoder)
    trial: Trial | None = None
    shares: bool = False
    workers_are_ahead: bool = True

    def on(self, ticket: Ticket) -> Ticket:
        if self.decoder_for(ticket) is self.trial:
            return ticket._replace(device_kinds=USUAL_KINDS)
        if self.device_kinds and ticket.key.sweep == 0 and ticket.key.batch >= self.device_from:
            return ticket._replace(device_kinds=self.device_kinds)
        return ticket._replace(finishes=self.shares and self.workers_are_ahead)

    def decoder_for(self, ticket: Ticket) -> DeviceDecoder | Trial:
        """What decodes the JPEGs that the ticket's worker has left encoded."""
        return self.trial if self.trial and self.trial.takes(ticket.key) else self.decoder
