"""Joins Ray Serve's request router to an ingress's `Placer`.

Serve makes one router for each process that holds a handle, from a copy of this module. So the
module keeps no state of its own.
"""

from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from warmkv.deployments.ingress.placer import Placer
from warmkv.deployments.messages import Acceptance, Call


class PrefixRouter(RequestRouter):
    # Serve passes over a replica that is slow to answer its probe. After its default of 0.1 s, a
    # replica that is merely busy would lose the requests whose prefixes it holds.
    queue_len_response_deadline_s = 2.0

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        Placer.of_process().update(
            {
                _address(replica.replica_id): (
                    replica.replica_metadata["profile"],
                    replica.routing_stats.get("report"),
                )
                for replica in replicas
            }
        )

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        assert pending_request is not None
        pending_request.routing_context.should_backoff = True  # or Serve spins when none accepts
        candidates = {_address(replica.replica_id): replica for replica in candidate_replicas}
        ranked = Placer.of_process().rank(pending_request.args[0], candidates.keys())
        return [[candidates[address]] for address in ranked]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any
    ) -> None:
        call: Call = pending_request.args[0]
        call.acceptance = Acceptance(_address(replica_id), result.cancel)


def _address(replica_id: ReplicaID) -> str:
    return replica_id.to_full_id_str()
