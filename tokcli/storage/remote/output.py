"""A file on its way to a bucket."""

import contextlib
import os

from tokcli.errors import TokcliError, stop_if_strict
from tokcli.storage.files import temporary_place
from tokcli.storage.output import PendingFile, partial_path, require_file_name
from tokcli.storage.remote import objects


class PendingObject(PendingFile):
    """An object that is written to a temporary file, since threads write at any position, and then uploaded.

    An upload is atomic. So `publish` needs no hidden name, and `close` has one only for a transaction's sake.
    """

    def __init__(self, url: str, tag: str | None) -> None:
        objects.require_writable(url)
        require_file_name(url)
        super().__init__(os.path.join(temporary_place(), f"upload-{os.urandom(6).hex()}"), syncs=False, is_private=True)
        self.name, self.destination = url, partial_path(url, tag or os.urandom(6).hex())
        self._is_uploaded = False

    def close(self) -> None:
        self._upload(self.destination)
        self._is_uploaded = True

    def publish(self) -> None:
        stop_if_strict()
        self._upload(self.name)

    def discard(self) -> None:
        super().discard()
        if self._is_uploaded:
            with contextlib.suppress(TokcliError):
                objects.remove(self.destination)

    def _upload(self, url: str) -> None:
        objects.upload(self.path, url, self.name)
        super().discard()
