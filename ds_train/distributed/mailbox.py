"""Pass JSON values between rank 0 and the other ranks, from any thread, through the key-value store."""

import json
import threading
from typing import Any

from ds_train.distributed.meeting import NO_TIMEOUT


class Mailbox:
    """Posts and takes values by key. Each is taken once."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._of_thread = threading.local()

    @property
    def _connection(self) -> Any:
        """This thread's own connection, since waiting on one locks other threads out of it."""
        if not hasattr(self._of_thread, "store"):
            self._of_thread.store = self._store.clone()
            self._of_thread.store.set_timeout(NO_TIMEOUT)
        return self._of_thread.store

    def post(self, key: str, value: Any) -> None:
        """Leave a value for another rank, without waiting."""
        self._connection.set(key, json.dumps(value))

    def take(self, key: str) -> Any:
        """Wait for a value, remove it from the store, and return it."""
        value = json.loads(self._connection.get(key))
        self._connection.delete_key(key)
        return value
