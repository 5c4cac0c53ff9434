"""Between the labels in a file and a head's outputs."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from pfm_core.models.architecture import Architecture
from pfm_core.tasks.examples import Examples


def labels_for(own: Architecture, output: str, given: Iterable[Iterable[str]]) -> tuple[str, ...]:
    """Words that differ only in case are one label. A model that has them all keeps their order, and so its head."""
    counts = Counter(label for each in given for label in each)
    labels = set(
        {label.casefold() if len(label) > 1 else label: label for label, _ in counts.most_common()[::-1]}.values()
    )
    return own.labels if own.output == output and labels == set(own.labels) else tuple(sorted(labels))


def outputs_of(own: Architecture, labels: Collection[str]) -> dict[str, int]:
    """The output for each of the `labels` that the model knows: by its name, or else in another case.

    Others' models often name what their data sets number, so for those a file of numbers alone counts outputs.
    """
    folded = [label.casefold() for label in own.labels]
    known = {label: folded.index(label.casefold()) for label in labels if folded.count(label.casefold()) == 1}
    known |= {label: number for number, label in enumerate(own.labels) if label in labels}
    if not own.task and not known and all(label.isdecimal() for label in labels):
        return {str(number): number for number in range(len(own.labels))}
    return known


def numbered(own: Architecture, examples: Examples, given: Sequence[Sequence[str]]) -> list[list[int]]:
    """Given each example's labels."""
    known = outputs_of(own, {label for each in given for label in each})
    for index, labels in enumerate(given):
        for label in (label for label in labels if label not in known):
            listed = ", ".join(sorted(own.labels)[:20])
            raise examples.mistake(index, f"the model was not trained on the label '{label}'. Its labels: {listed}.")
    return [[known[label] for label in labels] for labels in given]
