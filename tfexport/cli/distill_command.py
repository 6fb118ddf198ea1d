"""Defines `tfexport distill`, which writes a teacher's predictions for training a student."""

from typing import Annotated

from typer import Argument, Context, Option

from tfexport.cli import dataset_options as data
from tfexport.cli import job_options as job
from tfexport.cli import signature_options as options
from tfexport.cli.terminal import CaCert, Json, Verbose, working


def run(
    context: Context,
    student: Annotated[
        str,
        Argument(
            help="The student's export, as a folder or an address. An export of its tokenizer "
            "alone is enough."
        ),
    ],
    teacher: Annotated[
        str,
        Argument(
            help="The teacher's export, as a folder or an address. It must be a language model."
        ),
    ],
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
            help="The column that holds the chats, the texts or the prompts.",
            show_default="messages, else prompt with completion, else text",
        ),
    ] = None,
    completion_column: Annotated[
        str | None, Option(metavar="NAME", help="The column that holds each prompt's completion.")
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
    parameters = locals()
    with working(verbose):
        from tfexport.data.jobs.distill import DistillWork
        from tfexport.data.jobs.job_model import JobModel

        beam_arguments = job.beam_arguments(runner, context.args)
        template_arguments = options.named_values("template-argument", template_argument)
        student_model = JobModel.open(student, ca_cert)
        teacher_model = JobModel.open(teacher, ca_cert)
        work = DistillWork(
            student_model, teacher_model, top_k, completion_column, template_arguments
        )
        summary = job.run_job(work, parameters, beam_arguments)
    job.print_summary(summary, out, as_json)
