"""The Engine deployment's request router. Serve pickles this module by value, so it can hold no state."""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from seriatim.cluster.client.routing.serve_replicas import note_listed


class PinnedRouter(RequestRouter):
    """A Serve router that obeys the ingress's choice.

    It sends a call to the replica that its `replica` argument names, or to any if that one is gone.
    """

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        note_listed(self.app_name, tuple(replica.replica_id.unique_id for replica in replicas))

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        name = pending_request.kwargs.get("replica") if pending_request else None
        chosen = [each for each in candidate_replicas if each.replica_id.unique_id == name]
        if pending_request:
            pending_request.routing_context.should_backoff = True
        # Or Serve would first ask for its queue's length, and a frozen replica would hold up every call.
        for replica in chosen:
            self.replica_queue_len_cache.update(replica.replica_id, 0)
        return [chosen or candidate_replicas]
