"""Routing files as NumPy, torch and the engines write them."""

import base64
import gzip
import io
import json
import pickle
import runpy
import shlex
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from launch import ferry, job, refusal, report

EXPERTS = 16
RANDOM = np.random.default_rng(0)
# [layers, tokens, topk]. The first token of each layer has an unused slot.
LAYERS = RANDOM.random((5, 300, EXPERTS)).argsort(-1)[..., :3]
LAYERS[:, 0, 2] = -1
IDS = LAYERS[3]
WEIGHTS = RANDOM.random(IDS.shape, dtype=np.float32)
RUN = "run --ranks 2 --hidden 8 --routing"


def saved(*arrays):
    file = io.BytesIO()
    for array in arrays:
        np.save(file, array)
    return file.getvalue()


def zipped(save=np.savez, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def counts(ids):
    return np.bincount(ids[ids >= 0], minlength=EXPERTS).tolist()


def check(arguments, ids, warning=None):
    """Checks the counts of all tokens, and of each rank's first few, which depend on the order."""
    whole, errors = report(f"{RUN} {arguments}")
    assert whole["verified"] and whole["rows_per_expert"] == counts(ids)
    assert warning in errors if warning else errors == ""
    firsts = np.concatenate([share[:4] for share in np.array_split(ids, 2)])
    assert report(f"{RUN} {arguments} --tokens 4")[0]["rows_per_expert"] == counts(firsts)
    return whole


def test_arrays_saved_one_after_another_are_joined():
    parts = [IDS[:7].astype(np.int8), np.asfortranarray(IDS[7:200].astype(">i4")), IDS[:0]]
    Path("f").write_bytes(saved(*parts, IDS[200:]))
    assert check("f", IDS)["arrays"] == 4
    assert check("f --array 1", IDS[7:200])["array"] == "1"
    assert "routing   f, 4 arrays joined\n" in ferry(f"{RUN} f").stdout
    bench = report("bench --hidden 8 --only layout --routing f")[0]
    assert (bench["tokens"], bench["arrays"], bench["routing"]) == (150, 4, "f")


@pytest.mark.parametrize(
    "tail, warning",
    [
        (b"\n", "its last 1 bytes are no array of numbers"),
        (bytes(500), "its last 500 bytes are no array of numbers"),
        (saved({"note": 1}), "are no array of numbers, and are left out"),
        (saved(16, "note"), "array 1, which is [] of '<i8', has neither ids nor the weights"),
        (saved(WEIGHTS[:5]), "array 1, which is [5, 3] of '<f4', has neither"),
    ],
    ids=["newline", "padding", "pickle", "scalars", "floats"],
)
def test_a_tail_without_routing_is_left_out_with_a_warning(tail, warning):
    Path("f").write_bytes(saved(IDS) + tail)
    check("f", IDS, warning)


def test_weights_and_layers_are_the_same_in_every_format():
    """Ranks compare a hash of their ids and weights, so each file is read by a rank of its own."""
    weights = RANDOM.random(LAYERS.shape, dtype=np.float32)
    weights[3] = WEIGHTS
    safetensors.numpy.save_file({"topk_idx": IDS.copy(), "topk_weights": WEIGHTS}, "clean")
    safetensors.numpy.save_file({"topk_idx": LAYERS.copy(), "topk_weights": weights}, "layers")
    Path("pairs").write_bytes(saved(IDS[:9], WEIGHTS[:9].astype(">f8"), IDS[9:], WEIGHTS[9:]))
    Path("zip").write_bytes(zipped(topk_idx=IDS, topk_weights=np.asfortranarray(WEIGHTS)))
    Path("unweighted").write_bytes(saved(IDS))
    run = "run --hidden 8 --routing"
    ranks = job(*(f"{run} {file}" for file in ["clean", "layers --layer 3", "pairs", "zip"]))
    assert [(rank.returncode, rank.stderr) for rank in ranks] == [(0, "")] * 4
    assert "disagree on the routing" in job(f"{run} pairs", f"{run} unweighted")[0].stderr


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_is_read(save):
    Path("positional").write_bytes(zipped(save, IDS))
    assert check("positional", IDS)["array"] == "arr_0"
    extras = {"tokens": np.arange(300), "note": {"a": 1}, "hidden": WEIGHTS}
    Path("only").write_bytes(zipped(save, routed_experts=LAYERS.astype(np.int16), **extras))
    assert check("only --layer 3", IDS)["array"] == "routed_experts"
    Path("several").write_bytes(zipped(save, layer_2=LAYERS[2], layer_3=IDS))
    check("several --array layer_3", IDS)
    Path("usual").write_bytes(zipped(save, LAYERS[0], topk_idx=IDS, num_experts=20, hidden=24))
    usual = report("run --ranks 2 --routing usual")[0]
    assert (usual["hidden"], usual["rows_per_expert"]) == (24, [*counts(IDS), 0, 0, 0, 0])


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("axis", [0, 1])
def test_a_layer_is_taken_from_either_axis(axis, order):
    def write(*parts):
        arrays = (np.array(np.moveaxis(part, 0, axis), order=order) for part in parts)
        Path("f").write_bytes(saved(*arrays))

    write(LAYERS)
    whole = check("f --layer 3", IDS)
    assert [whole[key] for key in ("layer", "layers", "layer_axis")] == [3, 5, axis]
    # Requests differ in their tokens, which tells the axes apart even where the tokens are fewer.
    write(LAYERS[:, :2], LAYERS[:, 2:60])
    check("f --layer 3", IDS[:60])
    write(LAYERS[:, :60])
    check("f --layer 3", IDS[:60], f"pass --layer-axis {axis} to confirm that")
    check(f"f --layer 3 --layer-axis {axis}", IDS[:60])
    write(LAYERS[:, :4])
    check(f"f --layer 3 --layer-axis {axis} --experts {EXPERTS}", IDS[:4])


def test_a_dense_layer_gets_a_warning():
    Path("f").write_bytes(saved(np.stack([0 * IDS, IDS], 1)))
    assert "every id of layer 0 is 0, as in a dense layer" in report(f"{RUN} f --layer 0")[1]


def with_a_flipped_bit(archive):
    return archive[:1000] + bytes([archive[1000] ^ 1]) + archive[1001:]


def spreadsheet():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    return file.getvalue()


REFUSALS = [
    (saved(IDS, IDS[:, :2]), "", "array 0 has the shape [300, 3] and array 1 has [300, 2]"),
    (saved(IDS, IDS)[:-8], "", "array 1, at byte 7328, is cut short: it has 7192 bytes"),
    (saved(IDS) + b"\n" + saved(IDS), "", "at byte 7328, cannot be read, and others follow it"),
    (saved(IDS, IDS), "--layer 1", "if each of its 2 arrays is a layer, choose one with --array"),
    (saved(IDS), "--layer 0", "--layer and --layer-axis need three axes"),
    (saved(IDS), "--array 1", 'it has no array named 1, only ["0"]'),
    (saved(LAYERS), "", "as [layers, tokens, topk] has 5 layers; choose one with --layer"),
    (saved(LAYERS), "--layer 5", "--layer is 5, counted from 0, but"),
    (saved(LAYERS[:, :5]), "--layer 1", "does not tell which axis has the layers"),
    (saved(LAYERS, LAYERS[:4]), "--layer 1 --layer-axis 0", "has 5 layers and array 1 has 4"),
    (saved(LAYERS[None]), "--layer 1", "its shape is [1, 5, 300, 3], not [tokens, topk]"),
    (saved(LAYERS.ravel()), "--layer 1", "needs .reshape(-1, layers, topk)"),
    (saved({"topk_idx": IDS}), "", "it holds pickled Python objects"),
    (zipped(ids={"a": IDS}), "", "array ids: it holds pickled Python objects"),
    (zipped(a=IDS, b=IDS), "", 'only ["a", "b"]; choose the ids with --array'),
    (zipped(logits=WEIGHTS), "", "logits holds '<f4', not integers"),
    (zipped(topk_idx=IDS, topk_weights=WEIGHTS[:2]), "", "topk_weights has the shape [2, 3]"),
    (zipped(ids=IDS)[:-30], "", "zip archive, but is damaged or cut short"),
    (with_a_flipped_bit(zipped(ids=IDS)), "", "array ids: it is damaged"),
    (safetensors.numpy.save({"topk_idx": IDS.copy()})[:-1], "", "safetensors, but is damaged"),
    (spreadsheet(), "", "if it is a spreadsheet, save it as CSV"),
    (gzip.compress(saved(IDS)), "", "unpack it with `gzip -d`"),
    (base64.b64encode(saved(IDS)), "", "decode it with `base64 -d`"),
    (pickle.dumps(IDS), "", "it is a Python pickle"),
    ("1,2\n".encode("utf-16"), "", "it is UTF-16 text"),
    (b"[[1, 2], [3", "", "is not valid JSON"),
    (b"", "", "it is empty"),
]


@pytest.mark.parametrize("contents, flags, cause", REFUSALS, ids=[row[2] for row in REFUSALS])
def test_a_file_that_cannot_be_read_whole_is_refused_with_the_cause(contents, flags, cause):
    Path("f").write_bytes(contents)
    errors = refusal(f"{RUN} f {flags}")
    assert errors.startswith("error: f: ") and cause in errors


def convert(name, kind, monkeypatch):
    """Runs the line that the command suggests, in this interpreter, which has torch loaded."""
    message, line = refusal(f"{RUN} {shlex.quote(name)}").splitlines()
    assert f"it is {kind}, which --routing does not read" in message
    python, flag, program, *files = shlex.split(line)
    assert (python, flag, files) == ("python3", "-c", [name, f"{name}.npz"])
    Path("line.py").write_text(program)
    monkeypatch.setattr(sys, "argv", ["-c", *files])
    runpy.run_path("line.py")
    return shlex.quote(files[1])


def table(separator, cell="{}", end="\n"):
    return "".join(separator.join(map(cell.format, row)) + end for row in IDS)


CSV = "CSV or another table in text"
ROWS = [{"token": index, "experts": row} for index, row in enumerate(IDS.tolist())]
TEXTS = {
    "plain": (CSV, table(",")),
    "savetxt": (CSV, table(" ", "{:.18e}")),
    "excel": (CSV, "\ufeffRouting\r\n\r\na;b;c\r\n" + table(";", '"{}"', "\r\n") + ";;\r\n"),
    "tabs": (CSV, "slot 0\tslot 1\tslot 2\n" + table("\t")),
    "pandas": (CSV, ",0,1,2\n" + "".join(f"{n},{a},{b},{c}\n" for n, (a, b, c) in enumerate(IDS))),
    "lists": ("JSON", json.dumps(IDS.tolist(), indent=1)),
    "object": ("JSON", "\ufeff" + json.dumps({"model": {"a": "b"}, "ids": IDS.tolist()})),
    "objects": ("JSON", json.dumps(ROWS)),
    "lines of lists": ("JSON Lines", "\n".join(map(json.dumps, IDS.tolist()))),
    "it's lines of objects": ("JSON Lines", "\n".join(map(json.dumps, ROWS)) + "\n\n"),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_is_named_with_a_line_that_converts_it(name, monkeypatch):
    kind, text = TEXTS[name]
    Path(name).write_bytes(text.encode())
    check(convert(name, kind, monkeypatch), IDS)


def test_a_pt_file_is_named_with_a_line_that_converts_it(monkeypatch):
    import torch

    ids, layers = torch.tensor(IDS), torch.tensor(LAYERS, dtype=torch.int32)
    weights = torch.tensor(WEIGHTS).bfloat16().requires_grad_()
    for value, flags in [
        (ids, ""),
        ({"topk_idx": ids, "topk_weights": weights, "num_experts": EXPERTS, "model": "a"}, ""),
        (list(layers), "--array 3"),
    ]:
        for is_zip in (True, False):
            torch.save(value, "f.pt", _use_new_zipfile_serialization=is_zip)
            check(f"{convert('f.pt', 'a .pt file of torch.save', monkeypatch)} {flags}", IDS)

    # SGLang's recorder has a record for each forward pass.
    records = [{"rank": 0, "topk_ids_of_layer": part} for part in layers.split(128, 1)]
    torch.save({"records": records, "last_physical_to_logical_map": ids}, "f.pt")
    converted = convert("f.pt", "a .pt file of SGLang's recorder", monkeypatch)
    check(f"{converted} --layer 3", IDS)
    torch.save({"rank": 0, "logical_count": ids}, "f.pt")
    assert "recorder-mode per_token" in refusal(f"{RUN} f.pt")
