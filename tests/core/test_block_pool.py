"""Any series of pool operations, against a model that keeps whole prefixes and no hashes."""

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tests.support.stand_in import stand_in_engine
from warmkv.engine.audit import audit
from warmkv.engine.kv.token_chain import TokenChain

BLOCKS, BLOCK = 7, 2

token_lists = st.lists(st.integers(0, 1), max_size=5 * BLOCK)
namespaces = st.sampled_from(["", "namespace"])


def prefix(chain, position):
    return chain.namespace, chain.tokens[: (position + 1) * BLOCK].tolist()


class PoolMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.engine = stand_in_engine(BLOCKS, BLOCK)
        self.kv, self.pool = self.engine.kv, self.engine.kv._pool
        self.engine.kv.transfers = self.leases = []  # where the audit looks for holders
        self.announced = announced = set()
        self.kv.subscribe(
            lambda it, is_stored: (announced.add if is_stored else announced.remove)(it)
        )
        self.written = {}  # by block id: the prefix that ends in it

    def state(self):
        pool = self.pool
        blocks = [(block.holders, block.contents) for block in pool.blocks]
        return blocks, list(pool.free), list(pool.cached), dict(pool.index)

    def pick(self, data):
        return self.leases[data.draw(st.integers(0, len(self.leases) - 1))]

    @rule(
        tokens=token_lists,
        namespace=namespaces,
        reusable=st.integers(0, 5),
        spare=st.integers(0, 3),
    )
    def allocate_succeeds_exactly_when_there_is_room(self, tokens, namespace, reusable, spare):
        chain, before = TokenChain(tokens, BLOCK, namespace), self.state()
        blocks = len(chain.hashes)
        indexed = [(self.written[block.id], block) for block in self.pool.index.values()]
        wanted = [prefix(chain, position) for position in range(min(reusable, blocks))]
        hits = [block for written, block in indexed if written in wanted]
        needed = blocks - sum(block.holders > 0 for block in hits)
        has_room = needed + spare <= self.pool.available

        lease = self.kv.allocate(chain, blocks=blocks, reusable=reusable, keep_available=spare)
        assert (lease is not None) == has_room
        if lease is None:
            assert self.state() == before
            return
        assert lease.shared == len(hits)
        for position in range(lease.shared, blocks):
            self.written[lease.block_ids[position]] = prefix(chain, position)
        self.leases.append(lease)

    @precondition(lambda self: self.leases)
    @rule(data=st.data())
    def grow(self, data):
        lease, had_room = self.pick(data), self.pool.available > 0
        assert self.kv.grow(lease) == had_room
        if had_room:
            self.written[lease.block_ids[-1]] = None

    @precondition(lambda self: self.leases)
    @rule(data=st.data(), unwritten=st.integers(0, 3))
    def commit(self, data, unwritten):
        lease = self.pick(data)
        self.kv.commit(lease, len(lease.chain.tokens) - unwritten)

    @precondition(lambda self: self.leases)
    @rule(data=st.data(), keep=st.sampled_from([0, 0, 1, 2]), discard=st.booleans())
    def trim(self, data, keep, discard):
        lease = self.pick(data)
        kept = lease.block_ids[:keep]
        self.kv.trim(lease, keep, discard=discard)
        assert lease.block_ids == kept
        lease.chain = TokenChain(lease.chain.tokens[: keep * BLOCK], BLOCK, lease.chain.namespace)
        if not kept:
            self.leases.remove(lease)

    @invariant()
    def the_events_tell_what_the_index_has(self):
        assert self.announced == set(self.kv.hashes)

    @invariant()
    def every_holder_sees_its_own_prefix(self):
        audit(self.engine)
        for lease in self.leases:
            for position in range(len(lease.chain.hashes)):
                assert self.written[lease.block_ids[position]] == prefix(lease.chain, position)


TestPool = PoolMachine.TestCase
TestPool.settings = settings(max_examples=60, deadline=None, derandomize=True)


@settings(deadline=None, derandomize=True)
@given(token_lists, token_lists, namespaces, namespaces)
def test_hashes_are_equal_exactly_as_far_as_namespace_and_tokens_are(
    ours, theirs, namespace, their_namespace
):
    at_once, one_by_one = TokenChain(ours, BLOCK, namespace), TokenChain([], BLOCK, their_namespace)
    for token in theirs:
        one_by_one.append(token)
    assert len(one_by_one.hashes) == len(theirs) // BLOCK
    for position, (a, b) in enumerate(zip(at_once.hashes, one_by_one.hashes, strict=False)):
        assert (a == b) == (prefix(at_once, position) == prefix(one_by_one, position))
