"""An engine's fingerprint."""

import hashlib


def engine_fingerprint(of_workers: str, tower_identity: str | None) -> str:
    return (
        hashlib.sha256((of_workers + tower_identity).encode()).hexdigest() if tower_identity else of_workers
    )
