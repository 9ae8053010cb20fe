"""The server's side of one client, whatever carries the bytes. Sending to it never waits."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from rho_fsm.errors import FormatError, RhoError
from rho_fsm.peer import _frames, _limits, wire

Read: TypeAlias = Callable[[], Awaitable[bytes]]  # Gives b"" at the end.
# Raises OSError if the client has gone. Writing b"" asks only that.
Write: TypeAlias = Callable[[bytes], Awaitable[object]]
CHUNK_BYTES = 2**16
_BURST_BYTES = 2**20
_CATCH_UP_SECONDS = 0.05
_PROBE_SECONDS = 0.25


class Connection:
    """It is `speaking` until the client's input ends, then silent while replies are owed, and then
    closing, when it writes what is left and takes no more. A client that has gone, or that leaves
    too much unread, makes it close at once.
    """

    def __init__(self, handle: Callable[["Asker", dict[str, object]], None], stays: bool) -> None:
        self.speaking = True  # More requests may come.
        self.overflowed = False
        self._handle = handle
        self._stays = stays  # Open, even with nothing more to ask or to be answered.
        self._last_id = 0
        self._unanswered = 0
        self._closing = False
        self._unsent = bytearray()
        self._largest = 0  # Of the frames in `_unsent`.
        self._skipped = 0  # Updates left out since the last frame.
        self._wanted = asyncio.Event()
        self._deadline: asyncio.Timeout | None = None

    @property
    def behind(self) -> bool:
        return len(self._unsent) > _limits.BEHIND_BYTES

    def send(self, session: str, body: bytes, reply_to: int | None = None) -> None:
        if self._closing:
            return
        if len(self._unsent) - self._largest > _limits.BACKLOG_BYTES:
            self._overflow()
        else:
            self._add(session, body, reply_to)

    def send_update(self, session: str, body: bytes, unread_limit: int) -> None:
        """Send a frame that a later one makes up for, unless the client is too far behind."""
        if len(self._unsent) > unread_limit:
            self._skipped += 1
        else:
            self.send(session, body)

    def close(self) -> None:
        """Take no more requests, and end once the client has what was sent."""
        self.speaking, self._closing = False, True
        self._wanted.set()
        self._linger()

    async def receive(self, read: Read) -> None:
        """Handle requests until the client's input ends."""
        splitter = _frames.Splitter(_limits.FRAME_BYTES)
        while self.speaking:
            try:
                chunk = await read()
            except OSError:
                chunk = b""
            for line in splitter.feed(chunk):
                if self.speaking:
                    self._take(line)
                    # A flood of requests must neither hold up the runs nor outrun its replies.
                    await asyncio.sleep(_CATCH_UP_SECONDS if self.behind else 0)
            self.speaking &= bool(chunk)
        self._wanted.set()
        self._close_if_done()

    async def transmit(self, write: Write) -> None:
        """Write frames until the connection is closed or the client has gone."""
        try:
            async with asyncio.timeout(None) as self._deadline:
                while self._unsent or not self._closing:
                    self._linger()
                    if self._unsent:
                        # Each write that ends puts off the deadline, so the last ones are small.
                        size = CHUNK_BYTES if self._closing else _BURST_BYTES
                        chunk = bytes(self._unsent[:size])
                        del self._unsent[:size]
                        await write(chunk)
                    else:
                        self._largest = 0
                        await self._wait_for_frames(write)
        except OSError:  # The deadline's TimeoutError is one too.
            self._unsent.clear()
        finally:
            self._deadline = None
            self.close()

    async def _wait_for_frames(self, write: Write) -> None:
        self._wanted.clear()
        if self.speaking or self._stays:
            await self._wanted.wait()
            return
        # The end of its input does not show whether the client awaits replies or has gone.
        await write(b"")
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._wanted.wait(), _PROBE_SECONDS)

    def _take(self, line: _frames.Line) -> None:
        self._unanswered += 1
        try:
            if line.oversized:
                raise FormatError(f"a frame may have {_limits.FRAME_BYTES:,} bytes at most")
            fields = line.parse()
        except RhoError as error:
            Asker(self, line.salvage_id()).refuse(error)
        else:
            self._handle(Asker(self, _frames.id_of(fields)), fields)

    def _add(self, session: str, body: bytes, reply_to: int | None = None) -> None:
        self._last_id += 1
        skipped, self._skipped = self._skipped or None, 0
        frame = _frames.frame(
            body, id=self._last_id, reply_to=reply_to, session=session, skipped=skipped
        )
        self._unsent += frame
        self._largest = max(self._largest, len(frame))
        self._wanted.set()

    def _overflow(self) -> None:
        self.overflowed = True
        self._unsent = self._unsent[: self._unsent.find(b"\n") + 1]  # This one may be half sent.
        why = f"disconnected: more than {_limits.BACKLOG_BYTES:,} bytes of frames were not read"
        self._add(_frames.ROOT, _frames.body_of(wire.Error(why)))
        self.close()

    def _linger(self) -> None:
        if self._closing and self._deadline and not self._deadline.expired():
            self._deadline.reschedule(asyncio.get_running_loop().time() + _limits.LINGER_SECONDS)

    def _answered(self) -> None:
        self._unanswered -= 1
        self._close_if_done()

    def _close_if_done(self) -> None:
        if not (self.speaking or self._unanswered or self._stays or self._closing):
            self.close()


class Asker:
    """Where the one reply to a request goes."""

    def __init__(self, connection: Connection, request_id: int | None) -> None:
        self.connection = connection
        self.session = _frames.ROOT
        self.sender = _frames.USER
        self._request_id = request_id
        self._answered = False

    def answer(self, reply: wire.Event) -> None:
        if not self._answered:
            body, self._answered = _frames.body_of(reply), True
            self.connection.send(self.session, body, self._request_id)
            self.connection._answered()

    def refuse(self, why: object) -> None:
        self.answer(wire.Error(str(why)))
