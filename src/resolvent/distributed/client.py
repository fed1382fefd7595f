"""A Dask client that either connects to its scheduler within the timeout or is closed."""

from typing import Any

import distributed

_CLOSE_TIMEOUT_SECONDS = 10.0


class TimeoutClient(distributed.Client):
    """A client whose `timeout` also covers the handshake."""

    def start(self, **options: Any) -> None:
        try:
            # Dask's own timeout excludes the handshake, which never ends if the port accepts but does not answer.
            super().start(callback_timeout=options.get("timeout"), **options)
        except BaseException:
            # If the garbage collector closed the client, it would take a lock that the interrupted thread may hold.
            self.close(timeout=_CLOSE_TIMEOUT_SECONDS)
            raise
