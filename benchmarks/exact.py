"""The exact linear models on real features, against scikit-learn on the same rows in memory.

    python benchmarks/exact.py FOLDER [ridge penalties logistic speed kinds search classes wide]

It needs the "layers" of features.py. Each store is ten times `memory`, except in `speed`, which has
the default options. FOLDER keeps the stores, 3 GB in all, and scikit-learn's fits, so a
second run repeats only ours.
"""

import pickle
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from features import DATA
from harness import MB, in_fresh_process, machine, measure
from sklearn.base import clone
from sklearn.cluster import MiniBatchKMeans
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import (
    ElasticNet,
    Lasso,
    LogisticRegression,
    RidgeClassifier,
    RidgeClassifierCV,
)
from sklearn.linear_model._linear_loss import LinearModelLoss
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import featurestore as fst
import featurestore.sklearn
from featurestore._base.arguments import DEFAULT_MEMORY, parse_size
from featurestore._compute.data import ColumnData
from featurestore._compute.passes import Passes


def features(name, part, rows=None):
    """Return one of ResNet-50's layers, or its unpooled values, and the labels."""
    with np.load(DATA / f"layers-{part}.npz") as file:
        x = np.load(DATA / f"unpooled-{part}.npy", "r") if name == "unpooled" else file[name]
        return x[:rows], file["y"][: len(x[:rows])]


def scaled(model):
    return Pipeline([("scale", StandardScaler()), ("model", model)])


def stored(folder, name, x, y):
    """Return the path of a store of these rows, and a `memory` of a tenth of their size."""
    if not (path := folder / f"{name}.zarr").exists():
        fst.write(path, {"x": x, "y": y})
    return path, x.nbytes // 10


def cached(folder, name, compute):
    if not (path := folder / f"{name}.pickle").exists():
        path.write_bytes(pickle.dumps(compute()))
    return pickle.loads(path.read_bytes())


class Result(NamedTuple):
    model: Any
    passes: int
    reads: float
    memory: int
    seconds: float
    peak_mb: float
    added_mb: float

    def cost(self):
        return (
            f"{self.passes} passes, which read the store {self.reads:.1f} times, "
            f"{self.seconds:.1f} s, memory={self.memory / MB:.0f}MB, "
            f"{self.added_mb:.0f} MB added, {self.peak_mb:.0f} MB at the peak"
        )


def _fit(model, path, memory):
    store, rows, blocks = fst.open(path), [], ColumnData.blocks

    def counted(data, order, epochs=1, **options):
        rows.append(epochs * len(data) * ("x" in data))
        return blocks(data, order, epochs, **options)

    def numbered(*arguments, **options):
        labels.append(arguments[2])
        return add_up(*arguments, **options)

    labels, add_up = [], Passes.sum
    with (
        mock.patch.object(ColumnData, "blocks", counted),
        mock.patch.object(Passes, "sum", numbered),
        measure() as used,
    ):
        fst.sklearn.fit(model, store, memory=memory, progress=False)
    reads = sum(rows) / len(store)
    return Result(model, len(labels), reads, memory, used.seconds, used.peak_mb, used.added_mb)


def ours(model, store):
    return in_fresh_process(_fit, clone(model), *store)


def accuracies(found, expected, x, y):
    return f"accuracy {found.score(x, y):.4f} against {expected.score(x, y):.4f}"


def ridge(folder):
    (x, y), test = features("unpooled", "train"), features("unpooled", "test")[0][:, :4096]
    for mean in (0, 1000):
        name, rows = f"ridge-{mean}", x[:, :4096] + np.float32(mean)
        expected = cached(folder, name, lambda x=rows: RidgeClassifier().fit(x.astype(float), y))
        found = ours(RidgeClassifier(), stored(folder, name, rows, y))
        outputs = [m.decision_function(test + np.float32(mean)) for m in (found.model, expected)]
        gap = np.abs(outputs[0] - outputs[1]).max()
        yield f"Ridge, 20,000 x 4,096, plus {mean}", f"outputs within {gap:.0e}", found.cost()


def penalties(folder):
    x, y = features("layer2", "train")
    store, alphas = stored(folder, "layer2", x, y), np.logspace(-1, 5, 7)
    search = GridSearchCV(scaled(RidgeClassifier()), {"model__alpha": alphas}, cv=5)
    expected, found = (
        cached(folder, "penalties", lambda: clone(search).fit(x, y)),
        ours(search, store),
    )
    scores = [model.cv_results_["mean_test_score"] for model in (found.model, expected)]
    yield (
        "Ridge, 7 penalties x 5 folds, 60,000 x 512",
        f"alpha {alphas[found.model.best_index_]:g} against {alphas[expected.best_index_]:g}, "
        f"mean scores within {np.abs(scores[0] - scores[1]).max():.0e}",
        found.cost(),
    )
    model = scaled(RidgeClassifierCV(alphas))
    expected, found = cached(folder, "left-out", lambda: clone(model).fit(x, y)), ours(model, store)
    yield (
        "RidgeClassifierCV, 7 penalties, 60,000 x 512",
        f"alpha {found.model[-1].alpha_:g} against {expected[-1].alpha_:g}, best scores within "
        f"{abs(found.model[-1].best_score_ - expected[-1].best_score_):.0e}",
        found.cost(),
    )


def objective(model, x, y):
    penalty = np.sum(model[-1].coef_.astype(float) ** 2) / (2 * model[-1].C * len(x))
    return log_loss(y, model.predict_proba(x).astype(float)) + penalty


def in_memory(model, x, y, goal, limit):
    """Run scikit-learn until its objective is down to `goal`, or for `limit` seconds."""
    evaluate, losses, start = LinearModelLoss.loss_gradient, [], time.perf_counter()

    def watched(*arguments, **options):
        loss, gradient = evaluate(*arguments, **options)
        losses.append(loss)
        if loss <= goal or time.perf_counter() - start > limit:
            raise TimeoutError
        return loss, gradient

    with mock.patch.object(LinearModelLoss, "loss_gradient", watched), suppress(TimeoutError):
        clone(model).set_params(model__max_iter=10_000, model__tol=0).fit(x, y)
    return time.perf_counter() - start, len(losses), min(losses)


def optimum(model, store, x, y):
    """A long fit of ours, which scikit-learn then improves if it can."""
    start = ours(clone(model).set_params(model__tol=1e-5, model__max_iter=100), store).model
    return start.set_params(model__warm_start=True, model__tol=0, model__max_iter=10).fit(x, y)


def logistic(folder):
    (x, y), test = features("layer4", "train"), features("layer4", "test")
    store = stored(folder, "layer4", x, y)
    model = scaled(LogisticRegression())
    best = cached(folder, "optimum", lambda: optimum(model, store, x, y))
    found = ours(model, store)
    reached, least = objective(found.model, x, y), objective(best, x, y)
    seconds, passes, lowest = in_memory(model, x, y, reached, 2 * found.seconds)
    yield (
        "LogisticRegression(), 60,000 x 2,048",
        f"{reached / least - 1:.2%} above the optimum, {accuracies(found.model, best, *test)}",
        f"{found.cost()}; in memory, {lowest / least - 1:.2%} above after {seconds:.0f} s and "
        f"{passes} passes",
    )


def in_class_order(name, rows):
    x, y = features(name, "train", rows)
    order = np.argsort(y, kind="stable")
    return x[order], y[order]


def _own_fit(model):
    x, y = in_class_order("layer4", 40_000)
    with warnings.catch_warnings(action="ignore"), measure() as used:
        model.fit(x, y)
    return model, used.seconds


def speed(folder):
    x, y = in_class_order("layer4", 40_000)
    store = stored(folder, "layer4-sorted", x, y)[0], parse_size(DEFAULT_MEMORY)
    for model in (Pipeline([("model", LogisticRegression())]), scaled(LogisticRegression())):
        result, (own, seconds) = ours(model, store), in_fresh_process(_own_fit, model)
        yield (
            f"LogisticRegression(){' after a scaler' * (len(model) > 1)}, 40,000 x 2,048",
            f"{result.seconds / seconds:.2f} times scikit-learn's {seconds:.1f} s in RAM, "
            f"objective {objective(result.model, x, y):.4f} against {objective(own, x, y):.4f}",
            result.cost(),
        )


def kinds(folder):
    """Agreement on the test rows. A regression agrees within 1% of its target's deviation."""
    (x, y), test = in_class_order("layer2", 20_000), features("layer2", "test")[0]
    # Tops, shoes, and the two classes that are most often confused.
    tags = np.column_stack([np.isin(y, each) for each in ([0, 2, 4, 6], [5, 7, 9], [0], [6])])
    targets = {"classes": y, "tags": tags, "shirts": (y == 6).astype(np.float32)}
    # scikit-learn reaches the optimum only by Newton's method, and only in float64.
    converged = LogisticRegression(solver="newton-cholesky")
    for model, target in [
        (LinearDiscriminantAnalysis(), "classes"),
        (LinearSVC(), "classes"),
        (scaled(Lasso(0.001)), "shirts"),
        (scaled(ElasticNet(0.001)), "shirts"),
        (OneVsRestClassifier(converged), "classes"),
        (scaled(MultiOutputClassifier(converged)), "tags"),
    ]:
        name, y = (
            type(model[-1] if isinstance(model, Pipeline) else model).__name__,
            targets[target],
        )
        rows = x.astype(float) if name.endswith("Classifier") else x
        own = cached(folder, name, lambda model=model, x=rows, y=y: clone(model).fit(x, y))
        result = ours(model, stored(folder, f"layer2-{target}", x, y))
        gaps = np.abs(result.model.predict(test).astype(float) - own.predict(test))
        agree = (gaps <= 0.01 * y.std()).reshape(len(test), -1).all(1).mean()
        yield f"{name}, 20,000 x 512, {target}", f"{agree:.2%} of rows agree", result.cost()


def search(folder):
    x, y = features("layer3", "train", 20_000)
    store, cs = stored(folder, "layer3-third", x, y), np.logspace(-4, -0.5, 8)
    model = GridSearchCV(scaled(LogisticRegression()), {"model__C": cs}, cv=3, refit=False)
    patient = clone(model).set_params(estimator__model__max_iter=1000)
    expected, found = cached(folder, "search", lambda: patient.fit(x, y)), ours(model, store)
    slowest = max(ours(scaled(LogisticRegression(C=c)), store).passes for c in cs[-2:])
    scores = [each.cv_results_["mean_test_score"] for each in (found.model, expected)]
    yield (
        "8 values of C x 3 folds, 20,000 x 1,024",
        f"C {cs[found.model.best_index_]:.2g} against {cs[expected.best_index_]:.2g}, "
        f"mean scores within {np.abs(scores[0] - scores[1]).max():.4f}",
        f"{found.cost()}; the slowest single fit takes {slowest} passes",
    )


def thousand_labels():
    """Model-labelled: k-means on the third layer divides each of the ten classes into 100."""
    parts = [features("layer3", part) for part in ("train", "test")]
    labels = [100 * y for _, y in parts]
    for label in range(10):
        clusters = MiniBatchKMeans(100, n_init=1, random_state=0)
        clusters.fit(parts[0][0][parts[0][1] == label])
        for (x, y), out in zip(parts, labels, strict=True):
            out[y == label] += clusters.predict(x[y == label])
    return labels


def classes(folder):
    y, test_y = cached(folder, "labels", thousand_labels)
    order, test = np.argsort(y, kind="stable"), features("layer2", "test")[0]
    x, y = features("layer2", "train")[0][order], y[order]
    model = scaled(LogisticRegression(C=0.01, max_iter=1000))
    expected = cached(folder, "classes", lambda: clone(model).fit(x, y))
    found = ours(model, stored(folder, "classes", x, y))
    job = f"{model[-1]}, {len(set(y)):,} classes in order, 60,000 x 512"
    yield job, accuracies(found.model, expected, test, test_y), found.cost()


def wide(folder):
    (x, y), test = features("unpooled", "train"), features("unpooled", "test")
    store = stored(folder, "unpooled", x, y)
    for model in (LogisticRegression(C=0.01, max_iter=1000), RidgeClassifier(10_000)):
        name = type(model).__name__
        expected = cached(
            folder, f"wide-{name}", lambda model=model: scaled(clone(model)).fit(x, y)
        )
        found = ours(scaled(model), store)
        yield f"{model}, 20,000 x 30,000", accuracies(found.model, expected, *test), found.cost()


if __name__ == "__main__":
    jobs = {
        job.__name__: job
        for job in (ridge, penalties, logistic, speed, kinds, search, classes, wide)
    }
    warnings.simplefilter("ignore")
    where = Path(sys.argv[1])
    where.mkdir(exist_ok=True)
    print(machine(), end="\n\n")
    for chosen in sys.argv[2:] or jobs:
        for row in jobs[chosen](where):
            print(*row, sep="\n    ", flush=True)
