"""OneVsRestClassifier and MultiOutputClassifier of a linear model, whose labels share passes."""

import numpy as np
from sklearn.base import clone
from sklearn.dummy import DummyClassifier
from sklearn.multiclass import OneVsRestClassifier

from featurestore._base.rows import Array
from featurestore._errors import SchemaError
from featurestore.sklearn import _private as private
from featurestore.sklearn._context import Job, raise_first_error
from featurestore.sklearn._linear.designs import Designs, Labels
from featurestore.sklearn._linear.models import MINIATURE_ROWS, Fit, adopt


class PerLabel:
    """A wrapper's `fits`, one for each label, from which `finish` puts it together."""

    def __init__(self, job: Job, designs: Designs) -> None:
        self.job, step = job, job.last
        private.validate_parameters(step.estimator)
        y, labels = _labels(job, designs)
        # scikit-learn sets the wrapper up, and gives a constant model to a tag that never varies.
        self._wrapper = clone(step).set_params(estimator=DummyClassifier(), n_jobs=None)
        models, self.fits = self._wrapper.fit(np.zeros((len(y), 1)), y).estimators_, []
        for number, each in enumerate(labels):
            if isinstance(models[number], DummyClassifier):
                models[number] = clone(step.estimator)
                inner = Job(models[number], job.rows, job.before, scaler=job.scaler)
                weighted = designs.with_class_weights(inner, each)
                self.fits.append(Fit(inner, weighted, designs.context.weights))

    def finish(self) -> None:
        job, first = self.job, self.fits[0].job
        with job.guard():
            raise_first_error([fit.job for fit in self.fits])
            job.before = first.before
            adopt(job.last, self._wrapper)
            for model in (job.last, *job.last.estimators_):
                model.n_features_in_ = first.last.n_features_in_


def _labels(job: Job, designs: Designs) -> tuple[Array, list[Labels]]:
    """Return a few made-up rows of `y` with all its classes, and the labels of each model."""
    data, is_one_vs_rest = designs.context.data, isinstance(job.last, OneVsRestClassifier)
    columns = [designs.column(job.rows, number) for number in range(data.width("y"))]
    classes = [np.asarray(column.classes) for column in columns]
    counts = [len(each) for each in classes]
    y = np.column_stack([np.resize(each, MINIATURE_ROWS * max(counts)) for each in classes])
    if not is_one_vs_rest:
        return y, [*map(designs.require_classes, columns)]
    if len(columns) > 1 and not designs.has_tags():
        raise SchemaError(
            f"{data.where}: {data.name('y')} holds several labels in a row that are not tags of 0 "
            "and 1. Use MultiOutputClassifier in place of OneVsRestClassifier."
        )
    designs.require_classes(columns[np.argmax(counts)])
    binary = [each for column in columns for each in column.targets.one_vs_rest()]
    return y.squeeze(), [Labels(np.arange(2), targets) for targets in binary]
