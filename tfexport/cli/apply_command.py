"""Defines `tfexport apply`, which runs one signature over a dataset."""

from typing import Annotated

from typer import Context, Option

from tfexport.cli import dataset_options as data
from tfexport.cli import job_options as job
from tfexport.cli import signature_options as options
from tfexport.cli.terminal import CaCert, Json, Target, Verbose, working
from tfexport.errors import InputError


def run(
    context: Context,
    target: Target,
    signature: options.SignatureName,
    dataset: job.Datasets,
    out: job.Out,
    format: job.Format = "parquet",
    keep: job.Keep = None,
    config: data.Config = None,
    split: data.Split = None,
    column: data.Column = None,
    limit: data.Limit = None,
    encoding: data.Encoding = None,
    delimiter: data.Delimiter = None,
    no_header: data.NoHeader = False,
    input_column: Annotated[
        list[str] | None,
        Option(
            metavar="INPUT=COLUMN",
            help="Read another input of the signature from a column, as in text_pair=context. It "
            "may be repeated.",
            show_default="the column that has the input's name",
        ),
    ] = None,
    model_input: Annotated[
        list[str] | None,
        Option(
            "--input",
            metavar="NAME=JSON",
            help="Give another input of the signature one value for all rows. It may be repeated.",
        ),
    ] = None,
    max_new_tokens: options.MaxNewTokens = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
    num_beams: options.NumBeams = None,
    truncation: options.Truncation = None,
    option: options.GenerationOption = None,
    chat: options.Chat = False,
    system: options.System = None,
    template_argument: options.TemplateArgument = None,
    aggregation: options.Aggregation = None,
    overlap: options.Overlap = None,
    max_tokens: options.MaxTokens = None,
    prompt_name: options.PromptName = None,
    truncate_dim: options.TruncateDim = None,
    top_n: options.TopN = None,
    k: options.K = None,
    labels: options.Labels = None,
    hypothesis_template: options.HypothesisTemplate = None,
    multi_label: options.MultiLabel = None,
    shard_rows: job.ShardRows = None,
    runner: job.Runner = None,
    ca_cert: CaCert = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run one signature over a dataset, and write its outputs in shards."""
    parameters = locals()
    with working(verbose):
        from tfexport.data.jobs.job_model import JobModel
        from tfexport.data.jobs.running import work_named

        beam_arguments = job.beam_arguments(runner, context.args)
        options.require_chat(chat, system, template_argument)
        values = options.chosen_options(parameters) | options.named_values("input", model_input)
        columns = _columns_by_input(input_column or [])
        chat_options = options.named_values("template-argument", template_argument)
        chat_options["system"] = system
        model = JobModel.open(target, ca_cert)
        work = work_named(model, signature, values, columns, chat_options if chat else None, out)
        summary = job.run_job(work, parameters, beam_arguments)
    job.print_summary(summary, out, as_json)


def _columns_by_input(assignments: list[str]) -> dict[str, str]:
    """Parses the values of `--input-column`."""
    columns = {}
    for assignment in assignments:
        if "=" not in assignment:
            raise InputError(
                f"--input-column {assignment} is not INPUT=COLUMN. Write text_pair=context."
            )
        input_name, column = assignment.split("=", 1)
        columns[input_name] = column
    return columns
