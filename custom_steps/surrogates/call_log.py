"""The checkpoint: an SQLite file with the inputs and outputs of each finished simulator call."""

import io
import json
import os
import sqlite3
from collections.abc import Sequence
from typing import Any

import numpy as np

type Arrays = list[np.ndarray]

_APPLICATION_ID = int.from_bytes(b"PMHC")
_SCHEMA = f"""
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE calls (key BLOB UNIQUE, operation INTEGER, inputs BLOB, outputs BLOB);
COMMIT;
"""


class CallLog:
    """An open checkpoint. Each write is a transaction, so a kill leaves the file consistent."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        if not os.path.isdir(directory := os.path.dirname(os.path.abspath(path))):
            raise FileNotFoundError(f"Cannot write checkpoint={self.path!r}: no {directory}")
        try:
            self._connection = sqlite3.connect(os.path.abspath(path), check_same_thread=False)
        except sqlite3.OperationalError as error:
            raise OSError(f"Cannot open checkpoint={self.path!r}: {error}") from error
        try:
            if not self._connection.execute("SELECT * FROM sqlite_schema").fetchone():
                self._connection.executescript(_SCHEMA)
            (identifier,) = self._connection.execute("PRAGMA application_id").fetchone()
            if identifier != _APPLICATION_ID:
                raise sqlite3.DatabaseError("it is another program's database")
        except sqlite3.DatabaseError as error:
            self.close()
            raise ValueError(f"Cannot use checkpoint={self.path!r}: {error}") from error

    def close(self) -> None:
        self._connection.close()

    def set_default(self, name: str, value: Any) -> Any:
        """Return the setting `name`, after storing `value` (as JSON) if the file has none."""
        with self._connection as connection:
            statement = "INSERT OR IGNORE INTO settings VALUES (?, ?)"
            connection.execute(statement, (name, json.dumps(value)))
            query = "SELECT value FROM settings WHERE name = ?"
            return json.loads(connection.execute(query, (name,)).fetchone()[0])

    def append(self, key: bytes, operation: int, inputs: Arrays, outputs: Arrays) -> None:
        """Record one call of the Op with the index `operation`."""
        row = key, operation, _encode_arrays(inputs), _encode_arrays(outputs)
        with self._connection as connection:
            connection.execute("INSERT OR IGNORE INTO calls VALUES (?, ?, ?, ?)", row)

    def read_outputs(self, key: bytes) -> Arrays | None:
        """Return the outputs of the call with `key`, or None if it is not recorded."""
        row = self._connection.execute("SELECT outputs FROM calls WHERE key = ?", (key,)).fetchone()
        return row and _decode_arrays(row[0])

    def read_last_call(self, operation: int) -> tuple[Arrays, Arrays] | None:
        """Return the inputs and outputs of the latest call of an Op with finite outputs."""
        query = "SELECT inputs, outputs FROM calls WHERE operation = ? ORDER BY rowid DESC"
        calls = (map(_decode_arrays, row) for row in self._connection.execute(query, (operation,)))
        finite = ((x, y) for x, y in calls if all(np.isfinite(array).all() for array in y))
        return next(finite, None)


def _encode_arrays(arrays: Sequence[np.ndarray]) -> bytes:
    with io.BytesIO() as stream:
        for array in arrays:
            np.save(stream, array, allow_pickle=False)
        return stream.getvalue()


def _decode_arrays(content: bytes) -> Arrays:
    arrays = []
    with io.BytesIO(content) as stream:
        while stream.tell() < len(content):
            arrays.append(np.load(stream, allow_pickle=False))
    return arrays
