"""Extracts a typed record from each of many documents. Kill it at any time; a rerun goes on.

python examples/extract_records.py [FOLDER of .txt files]
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from continuum import Rejected, Session

MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"


class Arrival(BaseModel):
    ship: str = Field(max_length=40)
    cargo: Literal["timber", "grain", "coal", "salt"]
    tonnes: int = Field(ge=1, le=99_999)


def turn(note: str, **fields: object) -> list[dict[str, str]]:
    answer = Arrival.model_validate(fields).model_dump_json()
    return [{"role": "user", "content": note}, {"role": "assistant", "content": answer}]


# The grammar only keeps a reply in shape. The prompt has to say what is wanted.
INSTRUCTION = [
    {"role": "system", "content": "Copy the ship, cargo and tonnes of each note into JSON."},
    *turn("The Petrel brought 310 tonnes of salt.", ship="Petrel", cargo="salt", tonnes=310),
    *turn("At noon the Osprey landed 95 tonnes of coal.", ship="Osprey", cargo="coal", tonnes=95),
]


def documents() -> list[str]:
    if len(sys.argv) > 1:
        return [path.read_text() for path in sorted(Path(sys.argv[1]).glob("*.txt"))]
    ships, cargoes = ("Albatross", "Heron", "Curlew", "Gannet"), ("timber", "grain", "coal")
    return [
        f"The {ships[n % 4]} came in on day {n + 1} with {120 + 35 * n} tonnes of {cargoes[n % 3]}."
        for n in range(12)
    ]


def extract(document: str) -> str:
    try:
        reply = session.chat(
            [*INSTRUCTION, {"role": "user", "content": document}],
            response_format=Arrival,
            accept=lambda reply: Arrival.model_validate_json(
                reply.text
            ),  # one cut short is not kept
        )
    except Rejected as error:
        return f"failed     {error}"
    return f"{reply.step.tier:10} {Arrival.model_validate_json(reply.text)!r}"


with Session.open("records.db", model=MODEL, max_tokens=80) as session:
    # A document's state is used once, so none goes to disk. In memory, all share the instruction.
    session.set_layer_cache(None)
    with ThreadPoolExecutor(4) as pool:  # the calls in flight are batched
        for line in pool.map(extract, documents()):
            print(line, flush=True)
    print(f"{session.metrics().token_reduction_ratio():.0%} of prompt tokens saved")
