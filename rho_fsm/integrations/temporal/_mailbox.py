"""Reassembling clients' commands from numbered pieces. A retry may deliver a piece twice."""

from rho_fsm.integrations.temporal._wire import Json

_CLIENTS_REMEMBERED = 100


class Mailbox:
    def __init__(self, carried: list[Json]) -> None:
        # Each client's last piece, holding all the text received so far for its command.
        self._last = {piece["client"]: piece for piece in carried}

    def receive(self, piece: Json) -> str | None:
        """The command's text, if this piece is new and completes it."""
        client, place = piece["client"], (piece["serial"], piece["index"])
        last = self._last.get(client)
        if last and place <= (last["serial"], last["index"]):
            return None
        text: str = (last["text"] if last and piece["index"] else "") + piece["text"]
        self._last.pop(client, None)
        self._last[client] = piece | {"text": text if piece["more"] else ""}
        if len(self._last) > _CLIENTS_REMEMBERED:
            del self._last[next(iter(self._last))]
        return None if piece["more"] else text

    def carry(self) -> list[Json]:
        return list(self._last.values())
