"""Measures how many drafts real weights accept: SmolLM2 editing text, and SmolVLM reading a PDF.

    python -m benchmarks.acceptance

It runs on the CPU in float32, and checks each answer against that without speculation. It counts
tokens and not time. A GPU, where a further row costs less, would try longer drafts.
"""

import textwrap

from benchmarks.documents import pdf_of
from tests.support.in_process import serving_in_process
from tests.support.media import file_part
from tests.support.pictures import user

PROSE = (
    "The harbour office opens at seven on weekdays. Boats that stay overnight must register before "
    "noon, and pay for each metre of their length. Fresh water is free at the north pier, where "
    "the fuel station also sells ice and charts. Visitors may use the showers behind the office, "
    "and leave their rubbish in the green bins by the gate. In a storm, the harbour master may "
    "move any boat to a safer berth without asking its owner."
)
TYPOS = {"overnight": "overnihgt", "station": "staton", "showers": "shwoers", "safer": "saffer"}
CODE = '''\
def summarize(orders):
    """Returns the number of orders, and their total and largest price."""
    total = 0
    largest = 0
    for order in orders:
        price = order.quantity * order.unit_price
        total += price
        if price > largest:
            largest = price
    return len(orders), total, largest
'''


def edit(instruction: str, text: str) -> dict:
    """The text before the edit is the prediction."""
    message = {"role": "user", "content": f"{instruction}\n\n{text}"}
    return dict(messages=[message], prediction={"type": "content", "content": text})


def page_to_read() -> dict:
    """A page that fills one of SmolVLM's tiles. Its text layer is the prediction."""
    lines = " ".join(f"({line}) '" for line in textwrap.wrap(PROSE, 44))
    pdf = pdf_of([("/MediaBox [0 0 300 300]", f"BT /F 13 Tf 22 TL 20 285 Td {lines} ET")])
    return dict(messages=[user(file_part(pdf, max_dynamic_patch=1), "Convert this page to text.")])


def tasks() -> dict[str, dict[str, dict]]:
    misspelt = PROSE
    for right, wrong in TYPOS.items():
        misspelt = misspelt.replace(right, wrong)
    return {
        "HuggingFaceTB/SmolLM2-135M-Instruct": {
            "correct a text": edit("Repeat this text, with its spelling corrected.", misspelt),
            "rename in code": edit("Rewrite this code with `total` renamed to `revenue`.", CODE),
            "summarise": edit("Summarise this text in your own words.", PROSE),
        },
        "HuggingFaceTB/SmolVLM-256M-Instruct": {"read a PDF page": page_to_read()},
    }


def replies(model: str, requests: dict[str, dict], **options: object) -> list:
    settings = dict(max_tokens=128, logprobs=False, top_logprobs=None)
    with serving_in_process(model, overlap=False, **options) as server:
        return [
            server.chat(**request, **settings, extra_body={"ignore_eos": False})
            for request in requests.values()
        ]


def main() -> None:
    for model, requests in tasks().items():
        plain = replies(model, requests, speculation=False)
        fast = replies(model, requests, draft_sources="prediction")
        for name, expected, reply in zip(requests, plain, fast, strict=True):
            tokens, details = reply.usage.completion_tokens, reply.usage.completion_tokens_details
            accepted = details.accepted_prediction_tokens
            # Each step gives one token of its own, besides the drafts that it accepts.
            print(
                f"{name}: {tokens} tokens, {accepted} drafts accepted and "
                f"{details.rejected_prediction_tokens} rejected, "
                f"{tokens / (tokens - accepted):.2f} tokens a step; "
                f"same answer: {reply.choices == expected.choices}\n"
                f"  {reply.choices[0].message.content!r}",
                flush=True,
            )


if __name__ == "__main__":
    main()
