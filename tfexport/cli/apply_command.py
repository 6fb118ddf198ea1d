"""`tfexport apply`."""

from typing import Annotated

from typer import Argument, Context, Option

from tfexport.cli import dataset_options as data
from tfexport.cli import job_options as job
from tfexport.cli import signature_options as options
from tfexport.cli.terminal import CaCert, Json, Target, Verbose, working
from tfexport.errors import InputError


def run(
    context: Context,
    target: Target,
    signature: Annotated[
        str, Argument(help="One that `tfexport show` lists, or entities, rerank or chunks.")
    ],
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
            help="The column of another input, as text_pair=context.",
            show_default="that of its name",
        ),
    ] = None,
    model_input: Annotated[
        list[str] | None,
        Option("--input", metavar="NAME=JSON", help="One value of another input for all rows."),
    ] = None,
    max_new_tokens: options.MaxNewTokens = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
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
    shard_rows: job.ShardRows = None,
    runner: job.Runner = None,
    ca_cert: CaCert = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run one signature over a dataset, and write its outputs in shards."""
    given = locals()
    with working(verbose):
        from tfexport.data.jobs.job_model import JobModel
        from tfexport.data.jobs.running import work_named

        beam = job.beam_arguments(runner, context.args)
        options.require_chat(chat, system, template_argument)
        names = [*options.GENERATING, "aggregation", "overlap", "max_tokens", "prompt_name"]
        names += "truncate_dim", "top_n", "k"
        values = {name: given[name] for name in names if given[name] is not None}
        values |= options.named_values("input", model_input)
        if wrong := [text for text in input_column or () if "=" not in text]:
            raise InputError(
                f"--input-column {wrong[0]} is not INPUT=COLUMN. Write text_pair=context."
            )
        columns = dict(text.split("=", 1) for text in input_column or ())
        turn = options.named_values("template-argument", template_argument) | {"system": system}
        model = JobModel.open(target, ca_cert)
        work = work_named(model, signature, values, columns, turn if chat else None, out)
        summary = job.run_job(work, given, beam)
    job.print_summary(summary, out, as_json)
