"""The engine's simulation, for models with a sliding window, a recurrent state or both.

python -m tests.support.hybrid_simulation --steps 10000000
"""

from tests.support.engine_simulation import VOCABULARY, Episode, main
from tests.support.stand_in import stand_in_engine
from tests.support.stand_in_hybrid import true_blocks
from warmkv.engine.kv.hybrid.layout import HybridLayout


class HybridEpisode(Episode):
    command = "python -m tests.support.hybrid_simulation"

    def make_engine(self, blocks, block_size, **options):
        rng = self.rng
        has_window, has_state = rng.choice([(1, 0), (1, 0), (0, 1), (0, 1), (1, 1)])
        self.layout = layout = HybridLayout(
            window_tables=has_window * rng.randint(1, 3),
            window=has_window * rng.randint(1, 3),
            state=has_state * rng.randint(1, 3),
            lookahead=rng.randint(1, 3),
            least_gain=rng.choice([1, 1, 2]),
            interval=rng.choice([2, 3, 100]),
        )
        blocks += rng.choice([0, 4])  # so that windows move, and chats have several turns
        options["max_model_len"] = options["max_model_len"] or blocks * block_size
        # Often with no block to spare for a snapshot of the longest sequence.
        pool = layout.sequence_blocks(blocks) + rng.choice([0, rng.randint(1, 4 * blocks)])
        return stand_in_engine(pool, block_size, layout=layout, **options)

    def run(self):
        super().run()
        stats = self.engine.kv.snapshot_stats()
        self.seen["snapshots without room"] += stats.skipped
        self.seen["tokens that lacked a snapshot"] += stats.missed_tokens

    def step(self):
        super().step()
        for lease in self.scheduler.running.values():
            self.seen["steps with a window that has moved"] += bool(
                self.layout.window and lease.window_start
            )
            self.seen["replayed draft tokens"] += lease.replayed

    def draw_tokens(self):
        """Most hits need a prompt that goes on from a whole earlier conversation."""
        rng, longest = self.rng, self.scheduler.limits.max_model_len - 1
        turn = rng.choice(self.histories) + rng.choices(VOCABULARY, k=rng.randint(0, 3))
        return turn[:longest] if rng.random() < 0.3 else super().draw_tokens()

    def draw_fields(self, prompt):
        return {"stable_tokens": self.rng.choice([None, self.rng.randint(0, len(prompt))])}

    def true_blocks(self, chain):
        return true_blocks(chain, self.layout)

    def export(self):
        super().export()
        chain = self.draw_chain()
        if boundary := self.engine.kv.hit(chain):
            view = self.engine.kv.view_snapshot(chain, boundary)
            self.runner.run_launched()
            expected = self.true_blocks(view.chain)[boundary * chain.block_size :]
            assert self.runner.read(view.block_ids) == expected, "a snapshot has changed"
            self.seen["exported snapshots"] += 1

    def draw_import(self):
        chain, kv = self.draw_chain(), self.engine.kv
        if boundary := self.rng.randint(0, kv.match(chain)):
            self.seen["imports of snapshots"] += 1
            return kv.snapshot_chain(chain, boundary), boundary
        return chain, 0


if __name__ == "__main__":
    main(HybridEpisode)
