"""Times `chiasm batch --per-page` over born-digital PDFs, and over the same pages as ready PNGs.

    python -m benchmarks.documents http://127.0.0.1:23333

Every run has pages of its own, so none is found in a cache. Answers are short by default, which
gives rendering the largest share that it can have.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pypdfium2

from chiasm.core.media.limits import DEFAULT_DPI

PAGES_IN_FILE = 8
A4 = "/MediaBox [0 0 595 842]"


def stream(content: str, entries: str = "") -> str:
    return f"<< {entries} /Length {len(content)} >>\nstream\n{content}\nendstream"


def pdf_of(pages: list[tuple[str, str]], *more: str, catalog: str = "", trailer: str = "") -> bytes:
    """Each page is its dictionary's entries and its content. `more` are objects 4, 5 and so on."""
    first = 4 + len(more)
    kids = " ".join(f"{first + 2 * n} 0 R" for n in range(len(pages)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
        *more,
    ]
    for entries, content in pages:
        resources = "" if "/Resources" in entries else "/Resources << /Font << /F 3 0 R >> >>"
        own = f"/Contents {len(objects) + 2} 0 R {resources} {entries}"
        objects += [f"<< /Type /Page /Parent 2 0 R {own} >>", stream(content)]
    file, table = bytearray(b"%PDF-1.7\n"), "0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{body}\nendobj\n".encode("latin-1")
    size = len(objects) + 1
    end = f"trailer\n<< /Size {size} /Root 1 0 R {trailer} >>\nstartxref\n{len(file)}\n%%EOF\n"
    return bytes(file) + f"xref\n0 {size}\n{table}{end}".encode()


def page_of_text(rng: random.Random) -> tuple[str, str]:
    """Forty lines of prose above a ruled table of figures."""

    def word() -> str:
        return "".join(rng.choices("etaoinshrdlucmfw", k=rng.randint(2, 9)))

    lines = "".join(f"({' '.join(word() for _ in range(15))}) '" for _ in range(40))
    cells = "".join(
        f"{x} {y} 99 18 re S BT /F 9 Tf {x + 5} {y + 5} Td ({rng.uniform(0, 1e4):.2f}) Tj ET "
        for x in range(50, 500, 99)
        for y in range(50, 240, 18)
    )
    return A4, f"BT /F 10 Tf 13 TL 50 800 Td {lines} ET {cells}"


def write_file(folder: Path, number: int) -> None:
    """One PDF in `pdf`, and its pages in `png`."""
    rng = random.Random(f"{folder} {number}")
    data = pdf_of([page_of_text(rng) for _ in range(PAGES_IN_FILE)])
    (folder / "pdf" / f"{number}.pdf").write_bytes(data)
    for index, page in enumerate(pypdfium2.PdfDocument(data)):
        page.render(DEFAULT_DPI / 72).to_pil().save(folder / "png" / f"{number}-{index}.png")


def run(url: str, folder: Path, pages: int, max_tokens: int) -> dict[str, float]:
    output = folder.with_suffix(".jsonl")
    command = [sys.executable, "-m", "chiasm", "batch", url, str(folder), "-o", str(output)]
    command += ["--per-page", "--prompt", "Transcribe this page.", f"--max-tokens={max_tokens}"]
    began = time.monotonic()
    subprocess.run(command, check=True, stdout=sys.stderr)
    seconds = time.monotonic() - began
    rows = [row for row in map(json.loads, output.read_text().splitlines()) if "id" in row]
    if len(rows) != pages or any(row.get("error") for row in rows):
        raise SystemExit(f"Not every page in {folder} was answered: {rows[:1]}")
    return {"seconds": round(seconds, 2), "pages_per_s": round(pages / seconds, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--files", type=int, default=12, help=f"of {PAGES_IN_FILE} pages each")
    parser.add_argument("--warm-up-files", type=int, default=2)
    parser.add_argument("--max-tokens", type=int, default=64)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, ProcessPoolExecutor() as pool:
        for name, files in [("warm-up", arguments.warm_up_files), ("timed", arguments.files)]:
            folder, pages = Path(temporary, name), files * PAGES_IN_FILE
            for kind in ("png", "pdf"):
                (folder / kind).mkdir(parents=True)
            list(pool.map(write_file, [folder] * files, range(files)))
            png, pdf = (
                run(arguments.url, folder / kind, pages, arguments.max_tokens)
                for kind in ("png", "pdf")
            )
    ratio = round(pdf["seconds"] / png["seconds"], 3)
    print(json.dumps({"pages": pages, "png": png, "pdf": pdf, "pdf_over_png": ratio}))


if __name__ == "__main__":
    main()
