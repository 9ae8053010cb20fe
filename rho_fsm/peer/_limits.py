"""The peer protocol's limits."""

FRAME_BYTES = 16 * 2**20  # The size of the largest request.
# A client with more unread, not counting its largest frame, is disconnected.
BACKLOG_BYTES = 32 * 2**20
BEHIND_BYTES = 4 * 2**20  # A client with more unread is given time to catch up.
SHED_BYTES = 16 * 2**20  # A client with more unread is sent no progress updates of tools.
LINGER_SECONDS = 5.0  # How long a closing connection waits for a client that reads nothing.
CLIENTS = 256
SLOT_SECONDS = 1.0  # How long a client over the limit waits for another to leave.
MAX_WORKERS = 1_000
WAITING_REQUESTS = 1_000  # Per session.
SIDE_ASKS = 100  # In progress at once, per session.
# Limits on the wakes between agents that one request leads to: in a row, and in total.
WAKE_DEPTH = 32
WAKES = 4_000
