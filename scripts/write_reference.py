"""Writes the parts of docs/reference/ that are made from the code.

Usage: python -m scripts.write_reference

Each part stands between `<!-- generated: NAME -->` and `<!-- end -->`. In the tables of signatures
and of generation options, the column "What it does" is written by hand, and is kept.
"""

import inspect
import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer.main

import tfexport
from tfexport.cli.app import COMMANDS, app
from tfexport.format.generation_options import OPTIONS
from tfexport.format.signature_record import Input, Output, Signature
from tfexport.format.signatures import SIGNATURES

REFERENCE = Path(__file__).resolve().parent.parent / "docs/reference"
PART = re.compile(r"(<!-- generated: ([a-z ]+) -->\n)(.*?)(<!-- end -->)", re.DOTALL)
# The page says once that every command has these.
SHARED_FLAGS = ("--json", "--verbose")
LINE_WIDTH = 100


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def plain(text: str) -> str:
    """Escapes what Markdown would take for markup in a table's cell."""
    return re.sub(r"([|<*\[])", r"\\\1", text)


def descriptions(old_table: str) -> dict[str, str]:
    """Returns the second cell of each row, by the name in its first."""
    return dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", old_table, re.MULTILINE))


def choices(annotation: Any) -> tuple[str, ...]:
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return tuple(choice for part in get_args(annotation) for choice in choices(part))


def argument_name(argument: Any) -> str:
    name = argument.metavar or argument.name.upper()
    return name + "..." if argument.nargs == -1 and not name.endswith("...") else name


def option_row(option: Any, annotation: Any) -> list[str]:
    flag = ", ".join(f"`{name}`" for name in (*option.opts, *option.secondary_opts))
    meaning = plain(option.help)
    if option.is_flag:
        return [flag, meaning, "on" if option.default else ""]
    if values := choices(annotation):
        flag += f" ({', '.join(f'`{value}`' for value in values)})"
    elif option.metavar:
        flag = f"`{option.opts[0]} {option.metavar}`"
    default = option.default if isinstance(option.show_default, bool) else option.show_default
    if option.required:
        return [flag, meaning, "required"]
    if str(default).isdigit() and "port" not in option.name:
        default = f"{int(default):,}"
    return [flag, meaning, "" if default is None else plain(str(default))]


def commands(_: str) -> str:
    sections = []
    for name, command in typer.main.get_command(app).commands.items():
        parameters = inspect.signature(COMMANDS[name], eval_str=True).parameters
        arguments = [x for x in command.params if x.param_type_name == "argument"]
        rows = [[f"`{argument_name(x)}`", plain(x.help), ""] for x in arguments]
        rows += [
            option_row(x, parameters[x.name].annotation)
            for x in command.params
            if x not in arguments and set(x.opts).isdisjoint(SHARED_FLAGS)
        ]
        usage = " ".join(["tfexport", name, *map(argument_name, arguments), "[OPTIONS]"])
        options = table(["Argument or option", "What it does", "Default"], rows)
        sections.append(f"## {name}\n\n`{usage}`\n\n{plain(command.help)}\n\n{options}")
    return "\n".join(sections)


def input_cell(name: str, tensor: Input) -> str:
    return f"`{name}` {tensor.dtype}[{', '.join(['B', 'N'][: tensor.rank])}]"


def output_cell(name: str, tensor: Output) -> str:
    return f"`{name}` {tensor.dtype}[{', '.join(['B', *(x or 'N' for x in tensor.lengths)])}]"


def signature_row(signature: Signature, description: str) -> list[str]:
    inputs = [input_cell(*item) for item in signature.inputs.items()]
    outputs = [output_cell(*item) for item in signature.outputs.items()]
    if signature.has_named_outputs:
        outputs.insert(0, "Those that `tfexport show` lists")
    return [f"`{signature.name}`", description, "<br>".join(inputs), "<br>".join(outputs)]


def signatures(old_table: str) -> str:
    written = descriptions(old_table)
    rows = (signature_row(x, written.get(name, "")) for name, x in SIGNATURES.items())
    return table(["Signature", "What it does", "Inputs", "Outputs"], rows)


def companions(_: str) -> str:
    rows = (
        [f"`{name}`", ", ".join(f"`{other}`" for other in signature.companions)]
        for name, signature in SIGNATURES.items()
        if signature.companions
    )
    return table(["If you name", "You also get"], rows)


def generation_options(old_table: str) -> str:
    written = descriptions(old_table)
    rows = (
        [f"`{name}`", written.get(name, ""), plain(option.valid), as_json(option.off)]
        for name, option in OPTIONS.items()
    )
    return table(["Option", "What it does", "It must be", "When it is off"], rows)


def as_json(value: Any) -> str:
    return "not set" if value is None else f"`{json.dumps(value)}`"


def tensor_options(_: str) -> str:
    rows = (
        [f"`{name}`", tensor.dtype, as_json(tensor.default)]
        for name, tensor in SIGNATURES["generate"].inputs.items()
        if tensor.default is not None
    )
    return table(["Input", "Type", "Value"], rows)


def call_form(function: Callable[..., Any]) -> str:
    """Returns a function's name with its parameters and their defaults, and no types."""
    signature = inspect.signature(function)
    bare = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
    listed = str(inspect.Signature(bare)).replace("'", '"')[1:-1]
    lines = [f"tfexport.{function.__name__}("]
    indent = " " * len(lines[0])
    for parameter in listed.split(", "):
        if len(lines[-1]) + len(parameter) >= LINE_WIDTH:
            lines[-1:] = [lines[-1].rstrip(), indent]
        lines[-1] += f"{parameter}, "
    return "\n".join(lines).removesuffix(", ") + ")\n"


def functions(_: str) -> str:
    shown = tfexport.export, tfexport.verify, tfexport.exportable, tfexport.Client
    return f"```text\n{''.join(map(call_form, shown))}```\n"


WRITERS = {
    writer.__name__.replace("_", " "): writer
    for writer in (commands, signatures, companions, generation_options, tensor_options, functions)
}


def renewed(page: str) -> str:
    """Returns the text of a page, with each generated part made anew."""
    return PART.sub(lambda part: part[1] + WRITERS[part[2]](part[3]) + part[4], page)


def main() -> None:
    for page in REFERENCE.glob("*.md"):
        page.write_text(renewed(page.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()
