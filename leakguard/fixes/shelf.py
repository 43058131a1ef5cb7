"""A temporary file for what Tune must keep and seldom reads."""

import os
import tempfile
import threading
import weakref

Place = tuple[int, int]
"""A start and a size."""


class Shelf:
    """A file with no name, which goes when the last stand-in does, or the process."""

    def __init__(self) -> None:
        # /tmp is often held in memory, and /var/tmp is not.
        on_disk = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
        self._descriptor, path = tempfile.mkstemp(dir="/var/tmp" if on_disk else None)
        os.unlink(path)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._pid = os.getpid()
        self._writing = threading.Lock()
        self.size = 0

    @property
    def writable(self) -> bool:
        """A forked child shares the file, and would write over its parent's entries."""
        return os.getpid() == self._pid

    def put(self, data: bytes) -> Place:
        with self._writing:
            start, rest = self.size, memoryview(data)
            while rest:
                written = os.pwrite(self._descriptor, rest, start + len(data) - len(rest))
                if not written:
                    raise OSError("the disk that holds temporary files is full")
                rest = rest[written:]
            self.size += len(data)
        return start, len(data)

    def read(self, start: int, size: int) -> bytes:
        data = os.pread(self._descriptor, size, start)
        # One call moves at most 2 GiB.
        while len(data) < size:
            if not (more := os.pread(self._descriptor, size - len(data), start + len(data))):
                raise OSError("leakguard's temporary file has been cut short")
            data += more
        return data
