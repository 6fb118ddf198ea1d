"""Defines `tfexport compare`, which checks that two models answer alike."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import tfexport
from tfexport.cli import dataset_options as data
from tfexport.cli.terminal import CaCert, Json, Verbose, say, say_json, working
from tfexport.progress import count

if TYPE_CHECKING:
    from tfexport.tools.compare import Measure, ModelComparison

_TIMEOUT_SECONDS = 3600


def _threshold(meaning: str) -> Any:
    return Option(metavar="X", min=0, help=meaning, rich_help_panel="Thresholds")


def run(
    a: Annotated[
        str,
        Argument(
            help="The baseline model: an export's folder, or an address such as "
            "grpc://HOST:PORT/NAME or http://HOST:PORT/NAME."
        ),
    ],
    b: Annotated[str, Argument(help="The model to compare with A, also a folder or an address.")],
    dataset: data.Dataset = None,
    config: data.Config = None,
    split: data.Split = None,
    column: data.Column = None,
    limit: data.Limit = None,
    encoding: data.Encoding = None,
    delimiter: data.Delimiter = None,
    no_header: data.NoHeader = False,
    show: Annotated[
        int, Option(metavar="N", min=0, help="Show the N worst rows of each measure.")
    ] = 3,
    max_ids: Annotated[float, _threshold("The share of rows whose token ids may differ.")] = 0,
    max_labels: Annotated[float, _threshold("The share of rows whose label may differ.")] = 0,
    max_embeddings: Annotated[
        float, _threshold("The largest cosine distance allowed between a row's two embeddings.")
    ] = 1e-4,
    max_logprobs: Annotated[
        float, _threshold("The largest difference allowed in a token's log-probability.")
    ] = 1e-2,
    max_outputs: Annotated[
        float,
        _threshold(
            "The largest difference allowed in a probability, a score or an output of predict."
        ),
    ] = 1e-3,
    max_completions: Annotated[
        float, _threshold("The share of rows whose completion may differ.")
    ] = 0,
    ca_cert: CaCert = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show how the answers of model B differ from those of model A.

    The exit code is 1 if a difference is past its threshold.

    Without --dataset, the models are compared on tfexport's sample texts.
    """
    parameters = locals()
    with working(verbose), ExitStack() as stack:
        from tfexport.client.address import certificate_for
        from tfexport.data.readers import opening
        from tfexport.sources.references.hard_texts import sample_texts
        from tfexport.tools.compare import ModelComparison, Thresholds

        selection = data.selection_from(parameters)
        if dataset is None:
            corpus = opening.corpus_of_texts(sample_texts(), limit)
        else:
            corpus = stack.enter_context(opening.open_dataset(dataset, selection))
        clients = []
        for target in (a, b):
            certificate = certificate_for(target, ca_cert)
            client = tfexport.Client(
                target, timeout=_TIMEOUT_SECONDS, errors="return", ca_cert=certificate
            )
            clients.append(stack.enter_context(client))
        client_a, client_b = clients
        thresholds = Thresholds(
            max_ids, max_labels, max_embeddings, max_logprobs, max_outputs, max_completions
        )
        comparison = ModelComparison(client_a, client_b, thresholds, show)
        data.compare_with_progress(comparison.add_texts(corpus.texts), corpus)
    if as_json:
        say_json({"a": a, "b": b} | comparison.to_json())
    else:
        origin = dataset or "tfexport's samples"
        say(f"A: {a}\nB: {b}\nOn {count(comparison.rows, 'text')} of {origin}:")
        _print(comparison)
    raise Exit(0 if comparison.passed else 1)


def _print(comparison: "ModelComparison") -> None:
    from tfexport.sources.references.parity import excerpt

    for measure in comparison.measures:
        say(f"  {measure.name:<20}{_summary(measure)}", "" if measure.passed else "red")
        for worst in measure.worst:
            say(f"    row {worst.row}: {excerpt(worst.text)}")
            say(f"      A: {worst.gap.a}\n      B: {worst.gap.b}")
    if not comparison.compared_task:
        say(f"  No row of {comparison.task}, which is A's task, could be compared.", "red")
    if comparison.only_a:
        say(f"  B lacks {', '.join(comparison.only_a)}.", "red")
    if comparison.only_b:
        say(f"  B adds {', '.join(comparison.only_b)}.")
    if comparison.passed:
        say("B is within the thresholds of A.", "green")
    elif comparison.only_a or not all(measure.passed for measure in comparison.measures):
        say("B differs from A.", "red bold")
    else:
        say("Nothing shows that B answers as A does. Give texts that both take.", "red bold")


def _summary(measure: "Measure") -> str:
    skipped = f"; {measure.skipped:,} could not be compared" if measure.skipped else ""
    rows = f"{measure.differing:,} of {count(measure.rows, 'row')}"
    if measure.counts_rows:
        return f"{rows} differ (threshold {measure.threshold:.4g} of them){skipped}"
    gaps = f"mean {measure.mean:.2g}, largest {measure.largest:.2g}"
    return f"{measure.unit}: {gaps}; {rows} past {measure.threshold:.2g}{skipped}"
