"""Joins Ray Serve's request router to an ingress's `Placer`.

Serve makes one router for each process that holds a handle, from a copy of this module. So the
module keeps no state of its own.
"""

from typing import Any

from ray import serve
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from warmkv.deployments.ingress.attempt import Acceptance, Attempt
from warmkv.deployments.ingress.model_versions import ModelVersions, RunningEngine
from warmkv.deployments.ray_compat import UnaryReplica, address_of


class PrefixRouter(RequestRouter):
    # Serve passes over a replica that is slow to answer its probe. After its default of 0.1 s, a
    # replica that is merely busy would lose the requests whose prefixes it holds.
    queue_len_response_deadline_s = 2.0

    def initialize_state(self, **_: Any) -> None:
        ingress: Any = serve.get_replica_context().servable_object
        self._versions: ModelVersions = ingress.models.deployments[self._deployment_id.name]

    def create_replica_wrapper(self, replica_info: Any) -> RunningReplica:
        return UnaryReplica(replica_info)

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._versions.update(
            {
                address_of(it.replica_id): RunningEngine(
                    **it.replica_metadata, report=it.routing_stats.get("report")
                )
                for it in replicas
            }
        )

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        assert pending_request is not None
        pending_request.routing_context.should_backoff = True  # or Serve spins when none accepts
        candidates = {address_of(it.replica_id): it for it in candidate_replicas}
        attempt: Attempt = pending_request.args[0]
        ranked = self._versions.rank(attempt, candidates.keys())
        # More may have died with its last replica, and it may lose only a few. So have them probed.
        for address in ranked if attempt.avoid else ():
            self.replica_queue_len_cache.invalidate_key(candidates[address].replica_id)
        return [[candidates[address]] for address in ranked]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any
    ) -> None:
        pending_request.args[0].acceptance = Acceptance(address_of(replica_id), result.cancel)
