"""The ways in which rows hold images, and what is refused."""

import base64
import csv
import io
import json
from pathlib import Path

import pytest
from PIL import Image
from support import MODEL, assistant, column, command, recipe, user, write_lines, write_recipe
from tiny_vlms import asking, encoded, load, logprobs_of, noise
from transformers.image_utils import load_image

import zrl

ANSWERS = {"chosen": assistant("A red sky."), "rejected": assistant("No.")}


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def data_uri(image):
    return f"data:image/png;base64,{base64.b64encode(png(image)).decode()}"


def data(model, path, *options, status=0, **keys):
    write_recipe("recipe.toml", {"model": {"path": model}, "data": {"train": path, **keys}})
    return command("data", "recipe.toml", *options, status=status)


def tokens(*arguments, **keys):
    return [json.loads(line) for line in data(*arguments, "--json", **keys).stdout.splitlines()]


def test_every_layout_and_format_gives_the_same_logprob(vlm):
    from datasets import Dataset, Features, List, Value
    from datasets import Image as ImageFeature

    Path("rows/pictures").mkdir(parents=True)
    noise(0).save("rows/pictures/a.png")
    path, text = "pictures/a.png", {"type": "text", "text": "What?"}
    plain = {"prompt": "What?", "chosen": "A red sky.", "rejected": "No."}
    turn = lambda role, value: {"from": role, "value": value}  # noqa: E731
    files = {
        "trl": {"prompt": asking(None, "What?"), "images": [path], **ANSWERS},
        "unmarked": {"prompt": user("What?"), "image": path, **ANSWERS},
        "inline": {"prompt": user([{"type": "image", "image": path}, text]), **ANSWERS},
        "openai": {
            "prompt": user([{"type": "image_url", "image_url": {"url": data_uri(noise(0))}}, text]),
            **ANSWERS,
        },
        "factory": {
            "conversations": [turn("human", "<image>What?")],
            "chosen": turn("gpt", "A red sky."),
            "rejected": turn("gpt", "No."),
            "images": [path],
        },
    }
    for name, row in files.items():
        write_lines(f"rows/{name}.jsonl", [row])
    with open("rows/table.csv", "w", newline="") as file:
        csv.writer(file).writerows([[*plain, "images"], [*plain.values(), str([path])]])
    features = Features({name: Value("string") for name in plain} | {"images": List(ImageFeature())})
    dataset = Dataset.from_list([{**plain, "images": [noise(0)]}], features)
    dataset.to_parquet("rows/embedded.parquet")

    model, processor = load(vlm("idefics3"))
    expected = logprobs_of(model, processor, {**files["trl"], "images": [noise(0)]}, "chosen").sum().item()
    in_python = [{**plain, "image": image} for image in (noise(0), png(noise(0)), f"rows/{path}")]
    for given in ["rows/*.*", dataset, in_python]:
        found = column(zrl.logprobs(recipe(model={"path": vlm("idefics3")}), data=given), "ref_chosen_logps")
        assert found == pytest.approx([expected] * (7 if isinstance(given, str) else len(given)), rel=1e-5)


def test_llavas_conversations_have_the_processors_tokens_and_data_shows_each_images(vlm):
    noise(0).save("a.png")
    turns = [{"from": "human", "value": "What?\n<image>"}, {"from": "gpt", "value": "A sky."}]
    rows = [{"id": 1, "image": "a.png", "conversations": turns}]
    rows += [{"id": 2, "conversations": [{"from": "human", "value": "Hi."}, turns[1]]}]
    Path("llava.json").write_text(json.dumps(rows))
    with_image, without = tokens(vlm("qwen3_vl"), "llava.json", "--for=sft")
    inputs = encoded(load(vlm("qwen3_vl"))[1], asking("What?\n", None), [noise(0)], True)
    assert with_image["prompt_ids"] == inputs["input_ids"][0].tolist()
    assert with_image["image_tokens"] == [15] and "image_tokens" not in without
    shown = data(vlm("qwen3_vl"), "llava.json", "--for=sft")
    assert "15 tokens" in shown.stdout and "images = `image`), ignoring `id`" in shown.stdout + shown.stderr


def test_rotation_transparency_and_greyscale_come_out_as_from_transformers_loader(vlm):
    exif = Image.Exif()
    exif[0x0112] = 6
    noise(0).save("turned.jpg", exif=exif)
    Image.merge("RGBA", [*noise(1).split(), noise(2).split()[0]]).save("clear.png")
    noise(3).convert("L").save("grey.png")
    noise(4).convert("P").save("palette.gif")
    noise(5).convert("CMYK").save("print.jpg")
    names = ["turned.jpg", "clear.png", "grey.png", "palette.gif", "print.jpg"]
    row = {"prompt": asking(None, "What?"), **ANSWERS}
    model, processor = load(vlm("qwen3_vl"))
    expected = [
        logprobs_of(model, processor, {**row, "images": [load_image(name)]}, "chosen").sum().item()
        for name in names
    ]
    rows = [{**row, "images": [image]} for image in [*names, *map(Image.open, names)]]
    found = zrl.logprobs(recipe(model={"path": vlm("qwen3_vl")}), data=rows)
    assert column(found, "ref_chosen_logps") == pytest.approx(expected * 2, rel=1e-5)


def test_a_bad_image_is_named_with_its_row_or_skipped(vlm):
    noise(0).save("a.png")
    Path("cut.png").write_bytes(png(noise(0))[:200])
    Path("text.png").write_text("not a picture")
    Image.new("1", (10_000, 9_000)).save("huge.png")
    row = lambda *images, prompt="What?": {"prompt": user(prompt), "images": images, **ANSWERS}  # noqa: E731
    bad = [
        (row("gone.png"), "gone.png"),
        (row("cut.png"), "damaged"),
        (row("text.png"), "none of JPEG"),
        (row("huge.png"), "10000 x 9000 pixels"),
        (row("https://example.invalid/a.png"), "does not fetch"),
        (row("a.png", prompt="<image> or <image>?"), "number of images is 1"),
        (row(prompt="<image>What?"), "number of images is 0"),
        (row(prompt=[{"type": "video", "video": "a.mp4"}]), "video or audio"),
    ]
    for own, words in bad:
        write_lines("rows.jsonl", [row("a.png"), own])
        message = data(vlm("idefics3"), "rows.jsonl", status=2).stderr
        assert words in message and "line 2" in message, message
    write_lines("rows.jsonl", [row("a.png"), *(own for own, _ in bad)] + [row("a.png")] * 20)
    assert len(tokens(vlm("idefics3"), "rows.jsonl", skip_bad_rows=True)) == 21

    write_lines("rows.jsonl", [row("a.png")])
    assert "no vision tower" in data(MODEL, "rows.jsonl", status=2, skip_bad_rows=True).stderr
    assert (
        "has no `tiles`"
        in data(vlm("idefics3"), "rows.jsonl", status=2, processor_kwargs={"tiles": 1}).stderr
    )


def test_an_image_is_never_truncated(vlm):
    noise(0).save("a.png")
    noise(1, (8, 8)).save("small.png")
    rows = [
        {"prompt": asking(None, "What? " * 30), "images": [name], **ANSWERS}
        for name in ("small.png", "a.png")
    ]
    write_lines("rows.jsonl", rows)
    placeholder = load(vlm("qwen3_vl"))[0].config.image_token_id
    kept = set()
    for limit in (52, 58, 120):
        for row in tokens(vlm("qwen3_vl"), "rows.jsonl", max_length=limit):
            assert len(row["prompt_ids"]) + len(row["chosen_ids"]) <= limit
            assert row["prompt_ids"].count(placeholder) == [4, 15][row["row"]]
            kept.add((limit, row["row"]))
    assert {(52, 0), (58, 1)} <= kept and (52, 1) not in kept


def test_text_needs_no_python_and_images_name_the_extra(vlm):
    write_lines("text.jsonl", [{"prompt": user("Is <image> a tag?"), **ANSWERS}])
    write_recipe("recipe.toml", recipe(model={"path": vlm("idefics3")}, data={"train": "text.jsonl"}))
    command("dpo", "recipe.toml", ZRL_PYTHON="/bin/false")

    write_lines("images.jsonl", [{"prompt": user("What?"), "image": data_uri(noise(7)), **ANSWERS}])
    Path("without/torchvision").mkdir(parents=True)
    Path("without/torchvision/__init__.py").write_text("raise ImportError('no torchvision')")
    path = f"{Path('without').resolve()}:{Path(zrl.__file__).parents[1]}"
    ended = command("data", "recipe.toml", "--set=data.train=images.jsonl", status=2, PYTHONPATH=path)
    assert "zrl[vision]" in ended.stderr


def test_the_bundled_recipe_reads_a_picture_in_every_row(vlm):
    command("init", "smolvlm-256m")
    shown = command("data", "recipes/smolvlm-256m.toml", f"--set=model.path={vlm('idefics3')}")
    assert all(f"They have {count} images" in shown.stdout + shown.stderr for count in (168, 112))
