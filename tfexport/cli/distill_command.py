"""`tfexport distill`."""

from typing import Annotated

from typer import Argument, Context, Option

from tfexport.cli import dataset_options as data
from tfexport.cli import job_options as job
from tfexport.cli import signature_options as options
from tfexport.cli.terminal import CaCert, Json, Verbose, working


def run(
    context: Context,
    student: Annotated[str, Argument(help="An export or an address. Its tokenizer is enough.")],
    teacher: Annotated[str, Argument(help="An export of a language model, or its address.")],
    dataset: job.Datasets,
    out: job.Out,
    top_k: Annotated[int, Option(help="How many of the teacher's likeliest tokens to keep.")] = 16,
    format: job.Format = "parquet",
    keep: job.Keep = None,
    config: data.Config = None,
    split: data.Split = None,
    column: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The column of the chats, the texts or the prompts.",
            show_default="messages, else prompt with completion, else text",
        ),
    ] = None,
    completion_column: Annotated[
        str | None, Option(metavar="NAME", help="The column that completes the prompts.")
    ] = None,
    limit: data.Limit = None,
    encoding: data.Encoding = None,
    delimiter: data.Delimiter = None,
    no_header: data.NoHeader = False,
    template_argument: options.TemplateArgument = None,
    shard_rows: job.ShardRows = None,
    runner: job.Runner = None,
    ca_cert: CaCert = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Turn texts, prompts with completions, or chats into records to train a student on."""
    given = locals()
    with working(verbose):
        from tfexport.data.jobs.distill import Distilling
        from tfexport.data.jobs.job_model import JobModel

        beam = job.beam_arguments(runner, context.args)
        arguments = options.named_values("template-argument", template_argument)
        sides = JobModel.open(student, ca_cert), JobModel.open(teacher, ca_cert)
        summary = job.run_job(Distilling(*sides, top_k, completion_column, arguments), given, beam)
    job.print_summary(summary, out, as_json)
