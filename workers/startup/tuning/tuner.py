"""Times each matmul's tiles on this GPU and keeps the fastest. Only a tile with the same bits can win."""

import hashlib
import json
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from seriatim.kernels.cache_dir import cache_dir
from seriatim.kernels.triton import tiles
from seriatim.kernels.triton.tile_set import Matmul
from seriatim.kernels.triton.tiles import LinearTile
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.devices.timing import microseconds
from seriatim.workers.startup.tuning.trial import MatmulTrial, if_it_builds, same_bits

FORMAT_VERSION = 1
# Layers take turns, so that weights come from memory as they do in a step, and not from L2.
_LAYERS = 8
# A tile must be this much faster to replace the untimed choice, so that noise does not choose.
_WORTH_CHANGING = 0.98


class TimedTiles:
    """The file that remembers the fastest tiles of one kind of GPU, for one build of the kernels."""

    def __init__(self, gpu: Gpu) -> None:
        kernels = gpu.kernels
        sources = [path.read_text() for path in sorted(Path(tiles.__file__).parent.glob("*.py"))]
        key = [gpu.name, repr(kernels.chip), str(kernels.activation_dtype), kernels.identity(), sources]
        self.path = (
            cache_dir() / "tiles" / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]}.json"
        )
        self._choices = self._read()

    def _read(self) -> dict[str, str]:
        """What is missing or unreadable is timed again."""
        try:
            stored = json.loads(self.path.read_bytes())
            return dict(stored["tiles"]) if stored["version"] == FORMAT_VERSION else {}
        except (OSError, ValueError, KeyError, TypeError):
            return {}

    def find(self, matmul: Matmul, candidates: Sequence[LinearTile]) -> LinearTile | None:
        return next((tile for tile in candidates if str(tile) == self._choices.get(repr(matmul))), None)

    def add(self, choices: dict[Matmul, LinearTile]) -> None:
        """Other workers may write it too. Each replaces it whole, with what the others have added."""
        self._choices = self._read() | {repr(matmul): str(tile) for matmul, tile in choices.items()}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=self.path.parent, delete=False) as file:
            json.dump({"version": FORMAT_VERSION, "tiles": self._choices}, file, indent=1)
        Path(file.name).replace(self.path)


def _trial(gpu: Gpu, matmul: Matmul) -> MatmulTrial:
    return MatmulTrial(gpu.kernels, matmul, list(gpu.kernels.matmuls[matmul].values())[:_LAYERS])


def time_tiles(gpu: Gpu, matmul: Matmul) -> dict[LinearTile, float | None]:
    """Each candidate's microseconds, or None if it does not build or lacks the smallest tile's bits."""
    trial = _trial(gpu, matmul)
    expected = trial.result(gpu.kernels.tiles.usable(matmul)[-1])
    times: dict[LinearTile, float | None] = {}
    for tile in gpu.kernels.tiles.candidates(matmul):
        result = if_it_builds(partial(trial.result, tile))
        agrees = result is not None and same_bits(result, expected)
        times[tile] = microseconds(gpu, partial(trial.launch, tile), *trial.weights) if agrees else None
    return times


def compile_candidates(gpu: Gpu, matmuls: Sequence[Matmul]) -> None:
    with gpu.kernels.compiling():
        for matmul in matmuls:
            trial = _trial(gpu, matmul)
            for tile in [*gpu.kernels.tiles.candidates(matmul), gpu.kernels.tiles.usable(matmul)[-1]]:
                trial.launch(tile, trial.weights[0])


def tune(gpu: Gpu) -> list[str]:
    """Choose a tile for each of `kernels.matmuls`. Returns a warning for each tile that had other bits."""
    tile_set = gpu.kernels.tiles
    remembered = TimedTiles(gpu)
    untimed = []
    for matmul in gpu.kernels.matmuls:
        candidates = tile_set.candidates(matmul)
        if tile := remembered.find(matmul, tile_set.usable(matmul)):
            tile_set.prefer(matmul, tile)
        elif len(candidates) > 1:
            untimed.append(matmul)

    compile_candidates(gpu, untimed)
    chosen = {}
    odd = set()
    for matmul in untimed:
        times = time_tiles(gpu, matmul)
        odd |= {f"{matmul.kernel} {tile}" for tile, took in times.items() if took is None}
        scores = {tile: took for tile, took in times.items() if took is not None}
        scores = scores or {tile_set.usable(matmul)[-1]: 0.0}
        scores[next(iter(scores))] *= _WORTH_CHANGING
        chosen[matmul] = min(scores, key=scores.__getitem__)
        tile_set.prefer(matmul, chosen[matmul])
    if chosen:
        remembered.add(chosen)
    return [f"The kernel {name} failed at some shape, and is not used there" for name in sorted(odd)]
