"""The server's end of a client's connection, over any transport. Sending never blocks."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from rho_fsm.errors import FormatError, RhoError
from rho_fsm.peer import _frames, _limits, wire

Read: TypeAlias = Callable[[], Awaitable[bytes]]  # Returns b"" at the end of the input.
# Raises OSError if the client has disconnected. Writing b"" checks for that and sends nothing.
Write: TypeAlias = Callable[[bytes], Awaitable[object]]
CHUNK_BYTES = 2**16
_BURST_BYTES = 2**20
_CATCH_UP_SECONDS = 0.05
_PROBE_SECONDS = 0.25


class Connection:
    """One client's connection, which goes through three states.

    - Open: `input_open` is true, and requests are read.
    - Half-closed: the client's input has ended, but replies are still owed, or `keep_open` is set.
    - Closing: the frames already queued are written, and new ones are dropped.

    It goes straight to closing if the client disconnects or leaves too much unread.
    """

    def __init__(
        self, handle: Callable[["Responder", dict[str, object]], None], keep_open: bool
    ) -> None:
        self.input_open = True
        self.overflowed = False
        self._handle = handle
        self._keep_open = keep_open  # Stay open even when no request or reply is left.
        self._last_id = 0
        self._unanswered = 0
        self._closing = False
        self._unsent = bytearray()
        self._largest = 0  # The size of the largest frame in `_unsent`.
        self._skipped = 0  # The number of updates dropped since the last frame.
        self._wake_writer = asyncio.Event()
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
        """Send a progress update, or drop it if the client has too much unread."""
        if len(self._unsent) > unread_limit:
            self._skipped += 1
        else:
            self.send(session, body)

    def close(self) -> None:
        """Take no more requests, and disconnect once the queued frames are written."""
        self.input_open, self._closing = False, True
        self._wake_writer.set()
        self._linger()

    async def receive(self, read: Read) -> None:
        """Handle requests until the client's input ends."""
        splitter = _frames.Splitter(_limits.FRAME_BYTES)
        while self.input_open:
            try:
                chunk = await read()
            except OSError:
                chunk = b""
            for line in splitter.feed(chunk):
                if self.input_open:
                    self._take(line)
                    # Yield, so that a flood of requests cannot starve the runs or outpace its
                    # replies.
                    await asyncio.sleep(_CATCH_UP_SECONDS if self.behind else 0)
            self.input_open &= bool(chunk)
        self._wake_writer.set()
        self._close_if_done()

    async def transmit(self, write: Write) -> None:
        """Write frames until the connection is closed or the client has gone."""
        try:
            async with asyncio.timeout(None) as self._deadline:
                while self._unsent or not self._closing:
                    self._linger()
                    if self._unsent:
                        # Each finished write extends the deadline, so write small chunks while
                        # closing.
                        size = CHUNK_BYTES if self._closing else _BURST_BYTES
                        chunk = bytes(self._unsent[:size])
                        del self._unsent[:size]
                        await write(chunk)
                    else:
                        self._largest = 0
                        await self._wait_for_frames(write)
        except OSError:  # This includes the deadline's TimeoutError.
            self._unsent.clear()
        finally:
            self._deadline = None
            self.close()

    async def _wait_for_frames(self, write: Write) -> None:
        self._wake_writer.clear()
        if self.input_open or self._keep_open:
            await self._wake_writer.wait()
            return
        # The input has ended. Probe to learn whether the client awaits replies or has gone.
        await write(b"")
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._wake_writer.wait(), _PROBE_SECONDS)

    def _take(self, line: _frames.Line) -> None:
        self._unanswered += 1
        try:
            if line.oversized:
                raise FormatError(f"a frame may have {_limits.FRAME_BYTES:,} bytes at most")
            fields = line.parse()
        except RhoError as error:
            Responder(self, line.salvage_id()).refuse(error)
        else:
            self._handle(Responder(self, _frames.id_of(fields)), fields)

    def _add(self, session: str, body: bytes, reply_to: int | None = None) -> None:
        self._last_id += 1
        skipped, self._skipped = self._skipped or None, 0
        frame = _frames.frame(
            body, id=self._last_id, reply_to=reply_to, session=session, skipped=skipped
        )
        self._unsent += frame
        self._largest = max(self._largest, len(frame))
        self._wake_writer.set()

    def _overflow(self) -> None:
        self.overflowed = True
        # Keep the first frame, since part of it may have been written already.
        self._unsent = self._unsent[: self._unsent.find(b"\n") + 1]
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
        if not (self.input_open or self._unanswered or self._keep_open or self._closing):
            self.close()


class Responder:
    """Sends the reply to one request. Once it has answered, it ignores further answers."""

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
