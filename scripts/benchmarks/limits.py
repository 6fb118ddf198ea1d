"""Time and memory at ten times the usual size, at the limits, and past them.

OUT is an export of a language model with the default limits, called in this process.
"""

import ctypes
import threading
from collections import Counter
from pathlib import Path
from typing import Any

import common as bench
import psutil

from tfexport.client.runtime.session import ModelSession
from tfexport.errors import ServerError
from tfexport.format.payloads import Tensors, request
from tfexport.format.versions import find_version

MIB = 2**20


def measured(model: ModelSession, signature: str, tensors: Tensors) -> tuple[float, float, str]:
    """Milliseconds, the most MB that the call added to the process, and its errors."""
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    process, done, errors = psutil.Process(), threading.Event(), Counter[str]()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    def call() -> None:
        try:
            found = Counter(model.call(signature, tensors)["error"].tolist())
            errors.update({e.partition(b":")[0].decode(): n for e, n in found.items() if e})
        except ServerError as error:
            errors["too_many_rows" if "too_many_rows" in error.message else error.code] = 1

    threading.Thread(target=watch).start()
    seconds = bench.seconds(call)
    done.set()
    shown = ", ".join(f"{count:,} × `{code}`" for code, count in errors.items())
    return seconds * 1e3, (max(sizes) - sizes[0]) / 1e6, shown


def main() -> None:
    parser = bench.arguments(__doc__)
    parser.add_argument("out", type=Path, metavar="OUT")
    flags = parser.parse_args()
    text = "".join(bench.corpora(flags.share).values()).encode("ascii", "ignore") * 2
    (model := ModelSession(find_version(flags.out))).warm_up()

    def rows(count: int, size: int) -> list[bytes]:
        return [text[i * size % MIB :][:size] for i in range(count)]

    def ids(count: int, size: int) -> list[Any]:
        return [range(1000, 1000 + size)] * count

    growing = {
        "`tokenize`, 64 rows of 2 KB": lambda n: ("tokenize", rows(64 * n, 2000), 0),
        "`tokenize`, a row of 200 KB": lambda n: ("tokenize", rows(1, 200_000 * n), 0),
        "`align`, 64 rows of 2 KB": lambda n: ("align", rows(64 * n, 2000), 0),
        "`detokenize`, 64 rows of 500 ids": lambda n: ("detokenize", ids(64 * n, 500), 0),
        "`embed`, 4 rows of 100 bytes": lambda n: ("embed", rows(4 * n, 100), 0),
        "`score_ids`, a row of 100 ids": lambda n: ("score_ids", ids(1, 100 * n), 0),
        "`generate`, 8 rows": lambda n: ("generate", rows(8 * n, 40), 8),
        "`generate`, 16 new tokens": lambda n: ("generate", ["1, 2, 3,"], 16 * n),
    }
    table = []
    for name, make in growing.items():
        cells = []
        for signature, given, new in map(make, (1, 10)):
            cells += measured(model, signature, request(signature, given, max_new_tokens=new))[:2]
        table.append([name, *(f"{cell:,.0f}" for cell in cells)])
    bench.print_machine()
    bench.print_table(
        "Ten times the size", ["Usual request", "ms", "MB", "10× ms", "10× MB"], table
    )

    extremes = {
        "`tokenize`, 32 rows of 2 MiB": ("tokenize", rows(32, 2 * MIB)),
        "`align`, 32 rows of 2 MiB": ("align", rows(32, 2 * MIB)),
        "`align`, a row of 60 MiB": ("align", [b"a" * 60 * MIB]),
        "`align`, 100 rows of 1 MiB": ("align", rows(100, MIB)),
        "`align`, a million rows": ("align", [b"a"] * 10**6),
        "`tokenize`, 2 MiB beside 1,000 tiny rows": ("tokenize", rows(1, 2 * MIB) + rows(1000, 9)),
        "`generate`, a prompt of 2 MiB": ("generate", rows(1, 2 * MIB)),
    }
    table = []
    for name, (signature, given) in extremes.items():
        tensors = request(signature, given, max_new_tokens=1)
        milliseconds, megabytes, errors = measured(model, signature, tensors)
        table.append([name, f"{milliseconds:,.0f}", f"{megabytes:,.0f}", errors or "none"])
    bench.print_table("At the limits, and past them", ["Request", "ms", "MB", "Errors"], table)


if __name__ == "__main__":
    main()
