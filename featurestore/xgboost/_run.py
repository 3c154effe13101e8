"""Where and within what limits a training runs: find the bins, and start its job."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import xgboost as xgb

from featurestore._base.arguments import DEFAULT_MEMORY, Size, parse_size, whole_number
from featurestore._base.threads import thread_count
from featurestore._compute.data import Data
from featurestore._storage.local import PathLike
from featurestore.xgboost._bins import Grid
from featurestore.xgboost._budget import default_leeway
from featurestore.xgboost._cluster import check_client, run_on_cluster
from featurestore.xgboost._job import Evals, Fold, Job
from featurestore.xgboost._matrix import SKETCH_ROWS, Settings
from featurestore.xgboost._params import check_device


@dataclass(frozen=True)
class Runner:
    """The fields are the options of `train`."""

    memory: Size | None
    client: Any
    progress: bool
    sketch_rows: int | None = SKETCH_ROWS
    cache_dir: PathLike | None = None

    @property
    def budget(self) -> int:
        return parse_size(DEFAULT_MEMORY if self.memory is None else self.memory)

    def check(self, params: dict[str, Any], data: Data, rounds: int) -> None:
        """Refuse what can be refused before a row is read."""
        whole_number(rounds, "num_boost_round")
        if self.client is not None:
            check_client(self.client, data)
        check_device(params, self.client)

    def run(
        self,
        boost: Callable[..., Any],
        params: dict[str, Any],
        parts: Sequence[tuple[Data, Evals]],
        rounds: int,
        *,
        classes: list[Any] | None,
        callbacks: list[xgb.callback.TrainingCallback],
        prints_scores: bool,
        model: xgb.Booster | None = None,
    ) -> Any:
        """Return the result of the `Job` that has a fold for each of `parts`."""
        asked = int(params.get("nthread", params.get("n_jobs", 0)))
        settings = Settings(
            classes,
            whole_number(params.setdefault("max_bin", 256), "max_bin", minimum=2),
            self.budget,
            asked if asked > 0 else thread_count(),
            self.progress,
            default_leeway() if self.memory is None else 0,
            len(parts),
        )

        def grid(data: Data) -> Grid | None:
            def foresee(bins: int) -> None:
                threads = settings.threads if self.client is None else 1
                settings.shape(data, None, bins).cached_nodes(params, threads)

            rows = self.sketch_rows
            return None if rows is None else settings.find_grid(data, rows, model, foresee)

        folds = [Fold(data, evals, grid(data)) for data, evals in parts]
        job = Job(params, folds, settings, self.cache_dir, rounds, callbacks, boost, prints_scores)
        return job.run() if self.client is None else run_on_cluster(self.client, job, asked)
