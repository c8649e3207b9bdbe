"""How a replica's tokens are gathered into messages."""

import asyncio

import pytest

from warmkv.deployments.replica.outbox import Outbox


class Wire:
    """Each message stays in flight until the test ends it."""

    def __init__(self):
        self._sent = asyncio.Queue()
        self.outbox = Outbox(self._post)

    async def _post(self, ingress, streams):
        arrival = asyncio.Future()
        self._sent.put_nowait((ingress, streams, arrival))
        await arrival

    def send(self, updates, ingress="ingress"):
        return asyncio.create_task(self.outbox.send(ingress, updates))

    async def in_flight(self):
        return await asyncio.wait_for(self._sent.get(), 30)

    async def is_silent(self):
        for _ in range(10):
            await asyncio.sleep(0)
        return self._sent.empty()


async def test_streams_that_are_due_together_share_a_message_and_wait_for_its_arrival():
    wire = Wire()
    leaver, stayer = wire.send([1, 2]), wire.send([3])
    _, streams, arrival = await wire.in_flight()
    assert streams == [[1, 2], [3]]
    leaver.cancel()
    assert await wire.is_silent()
    assert not stayer.done()
    arrival.set_result(None)
    await stayer
    assert not wire.outbox._gathering


async def test_a_slow_ingress_has_one_message_in_flight_and_delays_no_other():
    wire = Wire()
    sends = [wire.send([1])]
    *_, arrival = await wire.in_flight()
    sends += [wire.send([2]), wire.send([3], "other")]
    assert (await wire.in_flight())[:2] == ("other", [[3]])
    sends.append(wire.send([4]))
    assert await wire.is_silent()
    arrival.set_result(None)
    assert (await wire.in_flight())[:2] == ("ingress", [[2], [4]])


async def test_a_lost_message_fails_each_stream_in_it_and_no_other():
    wire = Wire()
    lost = [wire.send([1]), wire.send([2])]
    *_, arrival = await wire.in_flight()
    later = wire.send([3])
    arrival.set_exception(ConnectionError())
    for send in lost:
        with pytest.raises(ConnectionError):
            await send
    (await wire.in_flight())[2].set_result(None)
    await later
