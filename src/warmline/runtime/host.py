"""What the models of one process share: the thread pool, the memory budget and the disk."""

from contextlib import closing

from warmline.backends.memory import MemoryBudget
from warmline.backends.plan import ThreadPools
from warmline.runtime.config import disk_cache_config
from warmline.runtime.options import Options
from warmline.storage.disk_cache import DiskCache
from warmline.storage.sessions import Sessions
from warmline.storage.transcripts import Transcripts
from warmline.system.fair_lock import FairLock


class Host:
    """A `LoadedModel` borrows from one, and must be closed before it."""

    def __init__(
        self,
        options: Options,
        transcripts: Transcripts | None = None,
        disk: DiskCache | None = None,
        budget: MemoryBudget | None = None,
    ) -> None:
        """With no `budget`, a model is planned for the memory that is free when it loads."""
        self.budget = budget
        self.disk = disk or DiskCache(disk_cache_config(options))
        self.sessions = Sessions(transcripts or Transcripts(options.transcripts_file), self.disk)
        self.thread_pools: ThreadPools = {}
        self.cores = FairLock()  # held for a step, so that busy models take turns

    def close(self) -> None:
        self.disk.close()
        self.sessions.transcripts.close()
        self.thread_pools.clear()


def forget_blocks(options: Options, owners: tuple[str, ...]) -> None:
    """Removes deleted conversations' blocks from this machine's disk."""
    with closing(DiskCache(disk_cache_config(options))) as disk:
        disk.forget(*owners)
