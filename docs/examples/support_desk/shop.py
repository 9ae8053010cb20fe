"""The back end: orders in SQLite, and a record of all that was done about them."""

import sqlite3
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path

from rho_fsm import ToolError
from rho_fsm.ledger import Ledger

SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (
    id INTEGER PRIMARY KEY, customer TEXT, item TEXT, cents INTEGER, parcel TEXT
);
CREATE TABLE IF NOT EXISTS actions (action TEXT, order_id INTEGER, cents INTEGER, note TEXT);
INSERT OR IGNORE INTO orders VALUES
    (1041, 'c7', 'Tea towel', 1200, 'delivered'),
    (1042, 'c7', 'Glass teapot', 12000, 'damaged in transit'),
    (1043, 'c8', 'Copper kettle', 8000, 'delivered');
"""


@dataclass
class Order:
    id: int
    customer: str
    item: str
    cents: int
    parcel: str


class Shop:
    """It refuses with `ToolError`, which tells the model and the rules that nothing was done."""

    def __init__(self, path: str | Path = ":memory:") -> None:
        # Sync tools run in threads, so they take turns at the connection.
        self._db = sqlite3.connect(path, check_same_thread=False)
        weakref.finalize(self, self._db.close)
        self._lock = threading.Lock()
        self._db.executescript(SCHEMA)
        # All of the shop's conversations share this, for their limits and their waiting calls.
        self.ledger = Ledger(path if path == ":memory:" else Path(path).with_suffix(".ledger"))

    def order(self, order_id: int) -> Order:
        with self._lock:
            row = self._db.execute("SELECT * FROM orders WHERE id = ?", [order_id]).fetchone()
        if row is None:
            raise ToolError(f"There is no order {order_id}.")
        return Order(*row)

    def orders_of(self, customer: str) -> list[int]:
        with self._lock:
            rows = self._db.execute("SELECT id FROM orders WHERE customer = ?", [customer])
            return [order_id for (order_id,) in rows]

    def record(self, action: str, order_id: int, cents: int = 0, note: str = "") -> None:
        """Stands for the real thing: a call to the payment service, the carrier or the mailer."""
        with self._lock, self._db:
            self._db.execute(
                "INSERT INTO actions VALUES (?, ?, ?, ?)", [action, order_id, cents, note]
            )

    def actions(self) -> list[tuple[str, int, int]]:
        """Each action with its order and its amount, the oldest first."""
        with self._lock:
            query = "SELECT action, order_id, cents FROM actions ORDER BY rowid"
            return self._db.execute(query).fetchall()

    def close(self) -> None:
        self._db.close()
        self.ledger.close()
