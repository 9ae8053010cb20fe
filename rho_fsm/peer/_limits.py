"""The peer protocol's limits. docs/protocol.md says what happens at each."""

FRAME_BYTES = 16 * 2**20  # Of a request.
BACKLOG_BYTES = 32 * 2**20  # That a client has not read, its largest frame aside.
BEHIND_BYTES = 4 * 2**20  # Unread, at which a client is given time to catch up.
SHED_BYTES = 16 * 2**20  # Unread, at which a client is sent no more of a tool's progress.
LINGER_SECONDS = 5.0  # For which a closing connection waits on a client that reads nothing.
CLIENTS = 256
SLOT_SECONDS = 1.0  # For which one client too many waits for another to leave.
MAX_WORKERS = 1_000
WAITING_REQUESTS = 1_000  # In one session.
SIDE_ASKS = 100  # At once, in one session.
# Of the wakes that agents send as a result of one request: in a row, and in all.
WAKE_DEPTH = 32
WAKES = 4_000
