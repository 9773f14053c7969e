"""Reference counts for a fixed number of pages, or of slots."""

import heapq


class PagePool:
    """Gives the lowest free page, so that the high ones are never touched, and cost no memory."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.touched = 0  # Pages that have ever been taken.
        self._holders = [0] * size
        self._free = list(range(size))

    @property
    def free(self) -> int:
        return len(self._free)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def take(self) -> int:
        page = heapq.heappop(self._free)
        self._holders[page] = 1
        self.touched = max(self.touched, page + 1)
        return page

    def share(self, page: int) -> int:
        """Count one more holder. A negative number stands for no page."""
        if page >= 0:
            assert self._holders[page] > 0
            self._holders[page] += 1
        return page

    def release(self, page: int) -> None:
        if page >= 0:
            assert self._holders[page] > 0
            self._holders[page] -= 1
            if self._holders[page] == 0:
                heapq.heappush(self._free, page)
