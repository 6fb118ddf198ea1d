"""Fuzzes the REST decoder and the tokenizer.json reader, and prints one input for each fault.

Run it in the environment of scripts/test.py. Put what it finds into
tests/tokenizer/test_fuzzing.py.
"""

import argparse
import random
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

import benchmarks.common  # noqa: F401

from tests.support import fuzzing

# Of the files that are read, few are compiled too, since that takes seconds.
COMPILE_ONE_IN = 10


def fuzz(name: str, seeds: list[Any], check: Callable[..., bool], flags: Any) -> int:
    generator, end = random.Random(flags.seed), time.monotonic() + flags.seconds
    tried, read, faults = 0, 0, set()
    while time.monotonic() < end:
        data, tried = fuzzing.mutated(seeds, generator), tried + 1
        try:
            read += check(data, generator)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            # A panic in `tokenizers` is no `Exception`.
            place = traceback.extract_tb(error.__traceback__)[-1]
            if (fault := f"{type(error).__name__} at {place.name}:{place.lineno}") not in faults:
                faults.add(fault)
                print(f"{fault}: {str(error)[:200]!r}\n  {data!r}", flush=True)
    print(f"{name}: {tried:,} inputs, {read:,} read, {len(faults)} kinds of fault")
    return len(faults)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="for each of the two")
    parser.add_argument("--seed", type=int, default=1)
    flags = parser.parse_args()
    faults = fuzz("REST", fuzzing.BODIES, lambda body, _: fuzzing.check_body(body), flags)
    faults += fuzz(
        "tokenizer.json",
        fuzzing.tokenizer_files(),
        lambda data, chance: fuzzing.check_tokenizer(data, not chance.randrange(COMPILE_ONE_IN)),
        flags,
    )
    sys.exit(faults > 0)


if __name__ == "__main__":
    main()
