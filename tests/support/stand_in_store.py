"""The real store's rules and proof, over files in memory whose I/O happens when a test says so."""

from array import array
from collections import deque
from concurrent.futures import Future
from itertools import count

import numpy as np

from warmkv.engine.scheduler.rates import Rates
from warmkv.engine.store.catalog import Run
from warmkv.engine.store.keeper import Keeper, StoreLimits
from warmkv.engine.store.run_file import DamagedFileError, RunFile
from warmkv.engine.store.snapshot_loader import loader_for
from warmkv.engine.store.store import KVStore

FINGERPRINT = "stand-in"
NO_BUDGET = 1e18


class Limits(StoreLimits):
    """A block counts as one byte."""

    run_blocks = 3


class Folder:
    """Several stores may share one."""

    def __init__(self):
        self.files = {}  # by name: its run as last saved, and its contents
        self.names = map(str, count())
        self.clock = count(1).__next__


class StandInStore(KVStore):
    """It is its keeper's `Files` and its loader's `Reader`."""

    block_s = expected_block_s = 0.0

    def __init__(self, engine, quota_blocks, *, blocks_per_day=NO_BUDGET, folder=None):
        self.folder, self._runner = folder or Folder(), engine.runner
        self.jobs, self.reads = deque(), deque()
        self.while_copying = lambda: None
        limits = Limits(quota_blocks, blocks_per_day, 1, engine.kv.layout is not None)
        keeper = Keeper(self, limits, self.folder.clock)
        loader = loader_for(engine.kv, keeper, self, Rates())
        super().__init__(engine.kv, keeper, loader, self.jobs.append, self.folder.clock)
        engine.scheduler.store = self

    def wait(self, timeout_s):
        pass

    def settle(self):
        while self.reads:
            self.finish_read()
        while self.jobs:
            self.jobs.popleft()()

    def finish_read(self, index=0, *, fails=False):
        piece, chain, future = self.reads[index]
        del self.reads[index]
        if not future.set_running_or_notify_cancel():
            return
        _, file = self.folder.files.get(piece.run.name, (None, None))
        try:
            if file:
                file.prove(FINGERPRINT, chain, piece.run_start, piece.stop)
        except DamagedFileError:
            fails = True
        future.set_result(None if fails or not file else array("Q", file.kv.tobytes()))

    def names(self):
        return self.folder.files.keys()

    def describe(self, name):
        if name in self.folder.files:
            run = self.folder.files[name][0]
            return Run(name, run.hashes, run.size_bytes, run.used_at)
        return None

    def write(self, blocks, used_at):
        self.while_copying()
        self._runner.run_launched()
        kv = np.frombuffer(self._runner.read(blocks.block_ids), np.uint8)
        if not blocks.is_intact():
            return None
        chain, name = blocks.chain, next(self.folder.names)
        hashes = array("Q", chain.hashes[blocks.start : blocks.stop])
        file = RunFile.of(FINGERPRINT, chain, blocks.start, blocks.stop, kv)
        self.folder.files[name] = Run(name, hashes, len(hashes), used_at), file
        return self.describe(name)

    def touch(self, run):
        if run.name in self.folder.files:
            self.folder.files[run.name][0].used_at = run.used_at

    def remove(self, run):
        self.folder.files.pop(run.name, None)

    def read(self, piece, chain):
        self.reads.append((piece, chain, future := Future()))
        return future

    def place(self, kv, first, block_ids):
        self._runner.run_launched()
        size = self._runner.block_size
        self._runner.write(block_ids, kv[first * size : (first + len(block_ids)) * size], 0)
