"""What kind of classification a call asks for: its classes, and how its arguments are read.

Every metric of a classifier begins with `classification_problem`, and then asks the problem for its
inputs: `truth()`, and `decisions()` or `scores(reader)`. With no other options:

    y_true             y_pred                    kind          y_pred is read as
    0 or 1             floats, (rows,)           binary        the score of label 1
    0 or 1             (rows, 2)                 binary        a score for each class
    0 to 4             (rows, 5)                 multiclass    a score for each class
    three strings      strings, (rows,)          multiclass    labels, by a metric of decisions
    (rows, 5)          (rows, 5), multilabel=    multilabel    a score or a decision for each label

Classes that neither an option nor a shape gives are found as scikit-learn finds them: they are the
sorted labels that occur. Only host data can show them. The last section does that.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import jax
import numpy as np
from jaxtyping import PyTree

from jaxmetrics._src.core.limits import MAX_CLASSES, check_choice, check_count, check_number
from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.types import Average, Data, Label, bind
from jaxmetrics._src.inputs import readers, scores
from jaxmetrics._src.inputs.arguments import Argument, flag
from jaxmetrics._src.inputs.batch import Input
from jaxmetrics._src.inputs.call import GLANCE, CallData, Scope, Source
from jaxmetrics._src.inputs.columns import is_floating, is_text

Classes: TypeAlias = tuple[Label, ...]

_USUAL_PAIRS = ({0, 1}, {-1, 1})
_TELLING_ROWS = 16  # So many rows with only labels 0 and 1 are seldom a batch of more classes.


@dataclass(frozen=True)
class ClassificationProblem:
    """What a classifier's two arguments hold, and the inputs that a metric can make of them."""

    y_true: Argument
    y_pred: Argument
    kind: Literal["binary", "multiclass", "multilabel"] = "binary"
    size: int = 2  # Classes, or labels if multilabel.
    layout: scores.ScoreLayout = "each"  # What a row of y_pred holds, if it holds scores.
    from_logits: bool = False
    threshold: object = None  # As the caller gave it. It may be traced.
    holds_labels: bool = False  # y_pred does, and not scores.
    pos_label: Label | None = None  # None stands for 1, against 0 or -1.
    # In the order of per-class results, if they are known and not just numbered from 0. If they
    # are fewer than `size`, the last class is all the other labels.
    classes: Classes | None = None
    picked: tuple[int, ...] | None = None  # The classes that count, if not all in their order.

    def truth(self) -> Input:
        """Each label as its class's number. Unless it is multiclass, the positive one is 1."""
        return self._labels(self.y_true)

    def soft_truth(self) -> Input:
        has_classes = self.y_true.ndim == 2 and self.kind != "multilabel"
        return self.y_true.read(
            bind(scores.soft_truth, layout="classes" if has_classes else "each")
        )

    def scores(self, reader: Callable[..., PyTree], **options: Hashable) -> Input:
        """`y_pred` through a reader of `scores.py`, which is told how to understand it."""
        bound = bind(reader, layout=self.layout, from_logits=self.from_logits, **options)
        return self.y_pred.read(self._guarded(bound))

    def decisions(self) -> Input:
        """The predicted classes, numbered as in `truth`."""
        y_pred, threshold = self.y_pred, self.threshold
        if self.holds_labels:
            if threshold is not None or self.from_logits:
                raise ValueError(
                    f"{y_pred.name} has dtype {y_pred.dtype} and is read as labels, to "
                    "which threshold and from_logits do not apply. If it holds binary scores, "
                    "cast it to a float dtype."
                )
            return self._labels(y_pred)
        if threshold is not None:
            if self.kind == "multiclass":
                raise ValueError("threshold does not apply to a multiclass task. Leave it out.")
            reader = self.scores(scores.above_threshold).reader.function
            return y_pred.read(reader, self._thresholds(), self._levels)
        if self.layout == "each":
            reader = self._guarded(bind(scores.likelier_than_not, from_logits=self.from_logits))
        else:
            reader = bind(scores.top_class, reverse=self.layout == "reversed pair")
        return y_pred.read(reader, levels=self._levels)

    def average(self, average: Average) -> Average:
        """Check `average` against the problem, and resolve `"auto"`."""
        of_kind = {"binary": ["binary"], "multiclass": [], "multilabel": ["samples"]}[self.kind]
        choices = ["auto", *of_kind, "micro", "macro", "weighted", None]
        check_choice(f"average, for a {self.kind} task,", average, choices)
        if average == "auto":
            return "binary" if self.kind == "binary" else "macro"
        return average

    @property
    def names(self) -> Classes | None:
        """Of the entries of a per-class result, unless their indices name them."""
        classes = self.classes or tuple(range(self.size))
        names = classes if self.picked is None else tuple(classes[i] for i in self.picked)
        return None if names == tuple(range(len(names))) else names

    @property
    def averaged(self) -> tuple[int, ...] | None:
        """The classes that an average is over, if not all: those picked, less any ignored."""
        classes = self.classes or range(self.size)
        ignored = () if self.kind == "multilabel" else self.y_true.scope.ignored
        if not any(label in classes for label in ignored):
            return self.picked
        places = range(len(classes)) if self.picked is None else self.picked
        return tuple(i for i in places if classes[i] not in ignored) or self.picked

    def _thresholds(self) -> tuple[float | jax.Array, ...]:
        """One, or one for each label, as `choose_threshold` gives them."""
        given: Any = self.threshold
        by_label = self.kind == "multilabel" and np.shape(given) == (self.size,)
        # On the host, so that float64 scores meet them in full precision.
        each = [given] if not by_label else given if is_traced(given) else jax.device_get(given)
        return tuple(check_number("threshold", x) for x in each)

    def _labels(self, column: Argument) -> Input:
        if self.kind != "multiclass":
            guessed = self.layout != "each" and self.classes is None and self.pos_label is not None
            assumed = int(self.layout == "pair") if guessed else None
            reader = bind(readers.binary_labels, pos_label=self.pos_label, assumed_column=assumed)
        elif self.classes is None:
            reader = bind(readers.class_numbers, num_classes=self.size)
        else:
            others = self.size > len(self.classes)
            reader = bind(readers.class_places, classes=self.classes, allow_others=others)
        return column.read(reader, levels=self._levels)

    def _guarded(self, reader: Callable[..., Any]) -> Callable[..., Any]:
        """A reader of scores that notices labels in their place, where those would read wrongly."""
        positive, classes = self.pos_label, self.classes
        if self.layout != "each" or self.from_logits or isinstance(positive, str | None):
            return reader
        if classes[1] == max(classes) if classes else positive == 1:
            return reader
        return bind(readers.refusing_labels, reader=reader, pos_label=positive)

    @property
    def _levels(self) -> int | None:
        return None if self.kind == "multilabel" else self.size


def classification_problem(
    y_true: Argument,
    y_pred: Argument,
    options: Mapping[str, Any],
    *,
    decides: bool = False,
    picks: bool = False,
    average: Average = "macro",
    scores_label_1: bool = False,
) -> ClassificationProblem:
    """The problem of a metric with these options.

    Args:
        decides: The metric needs only decisions, so y_pred may hold labels.
        picks: The metric can leave classes out, so the option `labels` need not list them all.
        average: If it is "binary", or "auto" with two classes, one class must be the positive.
        scores_label_1: Without `pos_label`, one column of scores is that of label 1.
    """
    pos_label, listed = options.get("pos_label"), checked_labels(options.get("labels"))
    pos_label = None if pos_label is None else checked_label("pos_label", pos_label)
    size = _size(y_pred, options.get("num_classes"))
    problem = ClassificationProblem(
        y_true,
        y_pred,
        from_logits=flag(options, "from_logits"),
        pos_label=pos_label,
        threshold=options.get("threshold"),
    )
    has_positive = average in ("auto", "binary")
    if flag(options, "multilabel"):
        if y_true.ndim == 1:
            raise ValueError("multilabel=True needs two (rows, labels) arrays. For one, drop it.")
        holds_labels = decides and not is_floating(y_pred)
        problem = replace(
            problem, kind="multilabel", size=y_true.shape[1], holds_labels=holds_labels
        )
    elif decides and y_pred.ndim == 1 and _holds_labels(problem, size or len(listed or ())):
        problem = _of_labels(replace(problem, holds_labels=True), size, listed, picks, average)
    elif size and size > 2:
        problem = _of_columns(problem, size, listed)
    else:
        pair = listed if listed and len(listed) == 2 else shared_classes(y_true)
        # One column of scores does not say which class it speaks of. Of labels 1 and 2,
        # scikit-learn takes 1 for one metric and 2 for others, so the rest must be told.
        default = "one" if y_pred.ndim == 2 or scores_label_1 else None
        problem = _binary(problem, pair, default if has_positive else "greater")
    if problem.layout != "each" and not problem.from_logits:
        y_pred.facts.check_every_call(_doubt_columns, y_true.source, y_pred.source, y_pred.scope)
    if listed is None or (problem.kind == "binary" and has_positive):
        return problem
    return _picking(problem, listed, picks)


def soft_label_problem(
    y_true: Argument, y_pred: Argument, options: Mapping[str, Any]
) -> ClassificationProblem:
    """The problem of a truth that holds probabilities, whose classes are just its columns."""
    for name in ("pos_label", "labels", "ignore_index"):
        if options.get(name) is not None:
            raise ValueError(
                f"{name} names labels, but with soft_labels=True {y_true.name} holds "
                "probabilities, in the order of the scores. Drop it, and mask any padding."
            )
    if flag(options, "multilabel"):
        return classification_problem(y_true, y_pred, options)
    problem = ClassificationProblem(y_true, y_pred, from_logits=flag(options, "from_logits"))
    if (size := _size(y_pred, None)) is None or size <= 2:
        return replace(problem, layout="pair") if size == 2 else problem
    if y_true.ndim == 1:
        raise ValueError(
            f"{y_pred.name} has {size} classes, but {y_true.name} has one number for each "
            "observation. Pass a probability for each class, or drop soft_labels."
        )
    return replace(problem, kind="multiclass", size=size, layout="classes")


def _size(y_pred: Argument, num_classes: object) -> int | None:
    if num_classes is not None:
        num_classes = check_count("num_classes", num_classes, least=2, most=MAX_CLASSES)
    if y_pred.ndim == 1:
        return num_classes
    if is_text(y_pred):
        raise ValueError(f"{y_pred.name} holds strings in several columns. Pass one label per row.")
    size = check_count(f"The number of columns of {y_pred.name}", y_pred.shape[1], most=MAX_CLASSES)
    if num_classes not in (None, size):
        raise ValueError(
            f"num_classes is {num_classes}, but {y_pred.name} has {size} columns. Drop it."
        )
    return size


def _holds_labels(problem: ClassificationProblem, n_classes: int) -> bool:
    """Floats are labels where they cannot be binary scores, or are whole numbers on the host."""
    if not is_floating(problem.y_pred) or n_classes > 2:
        return True
    if problem.threshold is not None or problem.from_logits or is_text(problem.y_true):
        return False
    predicted = _model_classes(problem.y_pred)
    truth = None if predicted is None else _model_classes(problem.y_true)
    if predicted is None or truth is None:
        return False
    binary = len(truth) <= 2 and (problem.pos_label is not None or truth <= {-1, 1})
    return not (binary and predicted <= {0, 1} and len(truth | predicted) > 2)


def _of_labels(
    problem: ClassificationProblem,
    size: int | None,
    listed: Classes | None,
    picks: bool,
    average: Average,
) -> ClassificationProblem:
    """Where `y_pred` holds labels. `size` is `num_classes`, and `listed` the option `labels`."""
    if size and size > 2 and (listed is None or len(listed) != size):
        return _of_columns(problem, size, None)
    classes = listed or shared_classes(problem.y_true, problem.y_pred)
    if listed:
        binary = average == "binary" or (average == "auto" and len(listed) == 2)
    elif classes is None or size == 2 or average == "binary" or _is_usual(classes):
        binary = True
    elif len(classes) > 2:
        binary = problem.pos_label is not None and (average == "auto" or not picks)
    else:
        binary = problem.pos_label is not None or (
            average == "auto" and not _ignores_a_class(problem, classes)
        )
    if binary:
        return _binary(problem, classes, "one" if average in ("auto", "binary") else "greater")
    assert classes
    size = check_count("The number of classes", len(classes), most=MAX_CLASSES)
    return replace(problem, kind="multiclass", size=size + bool(listed and picks), classes=classes)


def _ignores_a_class(problem: ClassificationProblem, classes: Classes) -> bool:
    """Whether `ignore_index` is one of the classes, like a background of 0, and not padding."""
    greatest = max(classes)
    return not isinstance(greatest, str) and any(
        0 <= x < greatest for x in problem.y_true.scope.ignored
    )


def _of_columns(
    problem: ClassificationProblem, size: int, listed: Classes | None
) -> ClassificationProblem:
    """Where the columns of `y_pred`, or `num_classes`, say that there are more than two classes."""
    if problem.pos_label is not None:
        raise ValueError(
            f"pos_label does not apply to {size} classes. Pass average=None for one value each."
        )
    problem = replace(problem, kind="multiclass", size=size)
    if problem.holds_labels:
        return problem
    problem = replace(problem, layout="classes")
    if listed and len(listed) == size:
        return replace(problem, classes=listed)
    occurring = shared_classes(problem.y_true)
    # Labels that could be the columns' numbers are, even if some class is absent.
    if occurring and len(occurring) == size and occurring != tuple(range(size)):
        return replace(problem, classes=occurring)
    return problem


def _binary(
    problem: ClassificationProblem, pair: Classes | None, default: str | None
) -> ClassificationProblem:
    """`pair` are the labels, as far as they are known, in the order of any score columns.

    `default` says which of an unusual pair is positive without `pos_label`: "one" for label 1,
    "greater" for the greater, or None if the caller must say.
    """
    pair = pair if pair and len(pair) <= 2 else ()
    positive = problem.pos_label
    if positive is None and not _is_usual(pair):
        if default == "greater" and len(pair) == 2:
            positive = max(pair)
        elif default == "one" and (1 in pair or (len(pair) == 1 and problem.holds_labels)):
            positive = 1
    label = 1 if positive is None else positive
    if len(pair) == 1 and label not in pair and isinstance(label, str) == isinstance(pair[0], str):
        pair = tuple(sorted([*pair, label]))
    known = len(pair) == 2 and label in pair
    classes = (pair[pair[0] == label], label) if known else None
    problem = replace(problem, pos_label=positive, classes=classes)
    if problem.y_pred.ndim == 1:
        return problem
    if pair == (label,) and label not in (-1, 0, 1):
        raise ValueError(
            f"{problem.y_true.name} has only the label {label!r}, so there is no telling which of "
            "the two score columns is its own. Name them with labels."
        )
    first = pair[0] == label if known else label in (0, -1)
    return replace(problem, layout="reversed pair" if first else "pair")


def _is_usual(classes: Classes) -> bool:
    return any(set(classes) <= pair for pair in _USUAL_PAIRS)


def _picking(problem: ClassificationProblem, listed: Classes, picks: bool) -> ClassificationProblem:
    """With only the classes that `labels` lists, in its order."""
    places = {label: i for i, label in enumerate(problem.classes or range(problem.size))}
    if not places.keys() >= set(listed) or not (picks or len(listed) == problem.size):
        or_some = ", or some of those classes" if picks else ""
        raise ValueError(
            f"labels is {list(listed[:6])}, but {problem.y_pred.name} has scores for "
            f"{problem.size} classes. List one label for each{or_some}."
        )
    if problem.kind == "multilabel" and not picks:
        raise ValueError("labels does not apply to this multilabel metric. Select the columns.")
    return replace(problem, picked=tuple(places[label] for label in listed)) if picks else problem


def _doubt_columns(data: CallData, y_true: Source, y_pred: Source, scope: Scope) -> str | None:
    """A warning, if two labels come with probabilities that are not those of one event."""
    if not _columns_are_no_classes(data, y_true, y_pred, scope):
        return None
    return (
        f"{y_pred.name} is read as a score for each class, but its rows are probabilities "
        f"that do not sum to 1, and {y_true.name} has two labels. If the columns are seeds "
        "or models, pass one at a time, or use compare. Otherwise normalise each row."
    )


def _columns_are_no_classes(data: CallData, y_true: Source, y_pred: Source, scope: Scope) -> bool:
    truth, column = data.column(y_true), data.column(y_pred)
    if not (truth.on_host and column.on_host and is_floating(column.values)):
        return False
    if (counted := data.counted(scope)) is None:
        return False
    places = np.flatnonzero(counted)
    first = np.unravel_index(places[:GLANCE], counted.shape)
    rows = np.asarray(column.values)[first].astype(np.float64)
    in_range = ((rows >= 0) & (rows <= 1)).all()
    if not (in_range and (abs(rows.sum(axis=-1) - 1) > scores.SUM_TOLERANCE).any()):
        return False
    labels = np.unique(np.ravel(truth.values)[places]).tolist()
    # One batch of many classes may hold any two of them by chance.
    is_all = data.is_complete or column.shape[-1] == 2
    return len(labels) == 2 and (is_all or (labels == [0, 1] and len(places) >= _TELLING_ROWS))


# --------------------------------------------------------------------------------------------------
# The classes that occur in host data
# --------------------------------------------------------------------------------------------------


def shared_classes(*arguments: Argument) -> Classes | None:
    """The labels of unmasked observations, with those that other models of the call have shown.

    It is None if they may not be learnt, cannot be seen from the host, or are not all labels.
    """
    first = arguments[0]
    return first.facts.ask(_shared_labels, tuple(x.source for x in arguments), first.scope)


def _model_classes(argument: Argument) -> frozenset[Label] | None:
    """`shared_classes`, of this model alone."""
    return argument.facts.ask(_labels_in, argument.source, argument.scope)


def _labels_in(data: CallData, source: Source, scope: Scope) -> frozenset[Label] | None:
    return data.once(
        (_labels_in, source, scope), lambda: _distinct(data.known_values(source, scope))
    )


def _shared_labels(data: CallData, sources: tuple[Source, ...], scope: Scope) -> Classes | None:
    by_source = [_labels_in(data, source, scope) for source in sources]
    if None in by_source:
        return None
    labels = data.shared.labels.setdefault((sources, scope), set())
    labels.update(*filter(None, by_source))
    if len({isinstance(label, str) for label in labels}) > 1:
        names = " and ".join(source.name for source in sources)
        raise ValueError(f"{names} mix strings and numbers. Give them one type.")
    return tuple(sorted(labels))


def _distinct(values: np.ndarray | None) -> frozenset[Label] | None:
    if values is None:
        return None
    x = values.ravel()
    if is_floating(x):
        with np.errstate(invalid="ignore"):
            if any((some.astype(np.float64) % 1 != 0).any() for some in (x[:GLANCE], x)):
                return None
        return frozenset(int(label) for label in np.unique(x.astype(np.float64)))
    # The two extremes are quicker to find than to sort, and usually they are all.
    if len(x) and not is_text(x) and int(most := x.max()) - int(least := x.min()) <= 1:
        return frozenset({least.item(), most.item()})
    return frozenset(np.unique(x).tolist())


def checked_labels(labels: Data | None) -> Classes | None:
    if labels is None:
        return None
    listed: Any = [] if isinstance(labels, str) or is_traced(labels) else np.asarray(labels, object)
    classes = tuple(checked_label("Each of labels", label) for label in np.ravel(listed))
    kinds = {type(label) is str for label in classes}
    if len(kinds) != 1 or len(set(classes)) < len(classes) or np.ndim(listed) != 1:
        raise ValueError(
            "labels must list one or more different classes, all numbers or all strings, and be "
            f"static under jit; got {labels!r}."
        )
    return classes


def checked_label(name: str, label: object) -> Label:
    if isinstance(label, np.generic):
        label = label.item()
    if isinstance(label, str):
        return label
    if isinstance(label, int | float) and float(label).is_integer():
        return int(label)
    raise ValueError(
        f"{name} must be a whole number, a boolean or a string, and static under jit; "
        f"got {label!r}."
    )
