"""Draws the rows of data/shapes*.csv: pictures of shapes, with a right and a wrong count."""

import base64
import csv
import io
import random
from pathlib import Path

from PIL import Image, ImageDraw

SIDE = 96
CELL = SIDE // 3
COLOURS = {"red": (220, 30, 30), "green": (20, 150, 50), "blue": (30, 70, 220)}
WORDS = ["None", "One", "Two", "Three", "Four"]
# Each count is as often right as wrong, so the text alone gives nothing away.
COUNTS = [(right, wrong) for right in range(5) for wrong in range(5) if abs(right - wrong) in (1, 2)]


def picture(colours: list[str], dice: random.Random) -> str:
    """Returns the data URI of a PNG file with one shape of each of `colours`."""
    image = Image.new("RGB", (SIDE, SIDE), "white")
    pen = ImageDraw.Draw(image)
    for colour, cell in zip(colours, dice.sample(range(9), len(colours)), strict=True):
        left, top = (CELL * index + dice.randint(2, 8) for index in divmod(cell, 3))
        dice.choice([pen.ellipse, pen.rectangle])((left, top, left + 20, top + 20), COLOURS[colour])
    file = io.BytesIO()
    image.quantize(4).save(file, "PNG", optimize=True)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def write_rows(path: Path, rows: int, seed: int) -> None:
    dice = random.Random(seed)
    counts = [COUNTS[index % len(COUNTS)] for index in range(rows)]
    dice.shuffle(counts)
    with path.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["prompt", "chosen", "rejected", "image"])
        for right, wrong in counts:
            asked, other = dice.sample(list(COLOURS), 2)
            image = picture([asked] * right + [other] * dice.randint(1, 2), dice)
            table.writerow(
                [f"How many {asked} shapes are there?", f"{WORDS[right]}.", f"{WORDS[wrong]}.", image]
            )


if __name__ == "__main__":
    write_rows(Path("data/shapes.csv"), 168, seed=0)
    write_rows(Path("data/shapes-held-out.csv"), 112, seed=1)
