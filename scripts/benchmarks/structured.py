"""The rate of generation under 50 seeded JSON schemas, beside the plain rate on the same prompts.

Give it an export of SmolLM2, or its address. The plain call makes as many tokens as the other did,
and samples them, so that speculation does not shorten it.
"""

import argparse
import json
import random
import time
from typing import Any

import common as bench
import jsonschema

from tfexport import Client

NUM_SCHEMAS, MAX_TOKENS = 50, 48
NAMES = ["name", "city", "age", "price", "tags", "is_open", "summary", "id", "owner", "date"]
LEAVES: list[dict[str, Any]] = [
    {"type": "string"},
    {"type": "string", "maxLength": 20},
    {"type": "string", "format": "date"},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "integer", "minimum": 0, "maximum": 120},
    {"type": "number"},
    {"type": "boolean"},
    {"enum": ["red", "green", "blue", None]},
]


def object_schema(generator: random.Random, depth: int = 0) -> dict[str, Any]:
    def value() -> dict[str, Any]:
        kind = generator.choice(["leaf"] * 4 + ["array", "union"] + ["object"] * (depth < 2))
        if kind == "array":
            return {"type": "array", "items": generator.choice(LEAVES), "maxItems": 3}
        if kind == "union":
            return {"anyOf": generator.sample(LEAVES, 2)}
        return object_schema(generator, depth + 1) if kind == "object" else generator.choice(LEAVES)

    names = generator.sample(NAMES, generator.randint(1, 4))
    required = names[: generator.randint(1, len(names))]
    properties = {name: value() for name in names}
    closed = {"additionalProperties": False} if generator.random() < 0.7 else {}
    return {"type": "object", "properties": properties, "required": required} | closed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    client = Client(parser.parse_args().target)
    bench.print_machine()
    generator = random.Random(0)
    client.generate(["Warm up"], choices=["a", "b"])
    tokens, seconds, ratios, finished = 0, [0.0, 0.0], [], 0
    for seed in range(NUM_SCHEMAS):
        schema = object_schema(generator)
        (ids,) = client.chat_prompts(
            [f"Describe a shop in JSON: {', '.join(schema['properties'])}"]
        )
        # Each call has a first token of its own, so that neither resumes from the other's cache.
        held, plain = ([1000 + 2 * seed + kind, *ids] for kind in range(2))
        options: dict[str, Any] = {"temperature": 0.7, "seed": seed}
        start = time.perf_counter()
        (row,) = client.generate_ids(
            [held], json_schema=schema, max_new_tokens=MAX_TOKENS, **options
        )
        middle = time.perf_counter()
        count = len(row.token_ids)
        client.generate_ids([plain], min_new_tokens=count, max_new_tokens=count, **options)
        times = middle - start, time.perf_counter() - middle
        if row.finish_reason == "stop":
            jsonschema.validate(json.loads(row.completion), schema)
            finished += 1
        tokens += count
        seconds = [total + time_ for total, time_ in zip(seconds, times, strict=True)]
        ratios.append(times[1] / times[0])
    rates = [f"{tokens / total:.1f}" for total in seconds]
    header = ["With a schema", "Plain", "Ratio", "Lowest ratio", "Finished, and valid"]
    cells = [*rates, f"{seconds[1] / seconds[0]:.2f}", f"{min(ratios):.2f}", finished]
    bench.print_table(f"{NUM_SCHEMAS} schemas: tokens a second", header, [cells])


if __name__ == "__main__":
    main()
