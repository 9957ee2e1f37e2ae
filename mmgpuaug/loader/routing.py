"""Which of a batch's work the workers do, where that is decided while they run."""

from __future__ import annotations

from dataclasses import dataclass

from .parcel import Ticket


@dataclass
class Routing:
    """What each ticket tells its worker. It lives in the training process.

    Attributes:
        device_kinds: The kinds of JPEG that the device decodes, from ``device_from`` on.
        device_from: A batch's number, which in the training loop is its iteration.
    """

    device_kinds: frozenset[str] = frozenset()
    device_from: int = 0

    def on(self, ticket: Ticket) -> Ticket:
        if ticket.key.sweep == 0 and ticket.key.batch >= self.device_from:
            return ticket._replace(device_kinds=self.device_kinds)
        return ticket
