"""The back end: orders in SQLite, and a ledger of all that was done about them."""

import sqlite3
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path

from rho_fsm import ToolError

SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, item TEXT, cents INTEGER, parcel TEXT);
CREATE TABLE IF NOT EXISTS ledger (action TEXT, order_id INTEGER, cents INTEGER, note TEXT);
INSERT OR IGNORE INTO orders VALUES
    (1041, 'Tea towel', 1200, 'delivered'),
    (1042, 'Glass teapot', 12000, 'damaged in transit');
"""


@dataclass
class Order:
    id: int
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

    def order(self, order_id: int) -> Order:
        with self._lock:
            row = self._db.execute("SELECT * FROM orders WHERE id = ?", [order_id]).fetchone()
        if row is None:
            raise ToolError(f"There is no order {order_id}.")
        return Order(*row)

    def record(self, action: str, order_id: int, cents: int = 0, note: str = "") -> None:
        """Stands for the real thing: a call to the payment service, the carrier or the mailer."""
        order = self.order(order_id)
        if cents > order.cents:
            raise ToolError(f"Order {order_id} cost only {order.cents} cents.")
        with self._lock, self._db:
            self._db.execute(
                "INSERT INTO ledger VALUES (?, ?, ?, ?)", [action, order_id, cents, note]
            )

    def ledger(self) -> list[tuple[str, int, int]]:
        """Each action with its order and its amount, the oldest first."""
        with self._lock:
            query = "SELECT action, order_id, cents FROM ledger ORDER BY rowid"
            return self._db.execute(query).fetchall()

    def close(self) -> None:
        self._db.close()
