//! Naming a file that has no reader, with a shell line that converts it where there is one.

use std::path::Path;

use anyhow::{Error, anyhow};
use safetensors::SafeTensorError;
use serde::de::IgnoredAny;

const NO_READER: &str = "which --routing does not read";
/// The start of a `torch.save` in the format that is not a zip archive.
const OLD_TORCH: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46";

/// `error` is why `bytes` are not safetensors.
pub fn explain(bytes: &[u8], path: &Path, error: &SafeTensorError) -> Error {
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let compressed = |tool: &str| anyhow!("it is compressed; unpack it with `{tool}`");
    match text.trim_ascii_start() {
        // The header of safetensors is JSON that follows its length.
        _ if matches!(bytes, [_, _, _, _, 0, 0, 0, 0, b'{', ..]) => {
            anyhow!("it begins as safetensors, but is damaged or cut short ({error})")
        }
        [] => anyhow!("it is empty"),
        _ if bytes.starts_with(OLD_TORCH) => explain_torch(bytes, path),
        [0x80, 2..=5, ..] => {
            anyhow!("it is a Python pickle, {NO_READER}; save the ids with np.save")
        }
        [0x1f, 0x8b, ..] => compressed("gzip -d"),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => compressed("zstd -d"),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => compressed("xz -d"),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
            anyhow!(
                "it is UTF-16 text, {NO_READER}; for a line that converts CSV or JSON, save it as UTF-8"
            )
        }
        start if start.starts_with(b"version https://git-lfs") => {
            anyhow!("it is a Git LFS pointer; fetch the file with `git lfs pull`")
        }
        start if start.starts_with(b"k05VTVBZ") => {
            anyhow!(
                "it is an .npy file in base64, as vLLM's server sends it; decode it with `base64 -d`"
            )
        }
        [b'[' | b'{', ..] => explain_json(text, path),
        _ => explain_table(text, path)
            .unwrap_or_else(|| anyhow!("it is neither .npy nor safetensors, nor an .npz archive")),
    }
}

/// `pickle` describes what `torch.save` wrote. It is only searched for the keys of SGLang's expert
/// distribution recorder.
pub fn explain_torch(pickle: &[u8], path: &Path) -> Error {
    let has = |key: &[u8]| pickle.windows(key.len()).any(|window| window == key);
    let load = r#"import torch; d = torch.load(sys.argv[1], "cpu")"#;
    if has(b"topk_ids_of_layer") {
        let ids = r#"torch.cat([r["topk_ids_of_layer"] for r in d["records"]], 1).numpy()"#;
        let program = format!("{load}; np.savez(sys.argv[2], topk_idx={ids})");
        return convert("a .pt file of SGLang's recorder", "", &program, path);
    }
    if has(b"logical_count") || has(b"global_physical_count") {
        return anyhow!(
            "it is a .pt file of SGLang's recorder that has only counts of tokens; record with \
             --expert-distribution-recorder-mode per_token"
        );
    }
    let name = r#"d = {"topk_idx": d} if torch.is_tensor(d) else d if isinstance(d, dict) else dict(enumerate(d))"#;
    let arrays = "{str(k): v.tolist() if torch.is_tensor(v) else v for k, v in d.items()}";
    convert(
        "a .pt file of torch.save",
        "",
        &format!("{load}; {name}; np.savez(sys.argv[2], **{arrays})"),
        path,
    )
}

/// JSON has the array itself, an object of arrays, or a list of objects, one for each token. Either
/// kind of list may also come as JSON Lines.
fn explain_json(text: &[u8], path: &Path) -> Error {
    let values = serde_json::Deserializer::from_slice(text).into_iter::<IgnoredAny>();
    let has_lines = match values.take(2).collect::<Result<Vec<_>, _>>() {
        Ok(values) => values.len() > 1,
        Err(error) => {
            return anyhow!("it begins as JSON, {NO_READER}, and is not valid JSON: {error}");
        }
    };
    let (what, load) = match has_lines {
        true => ("JSON Lines", r#"[json.loads(l) for l in open(sys.argv[1], "rb") if l.strip()]"#),
        false => ("JSON", r#"json.load(open(sys.argv[1], "rb"))"#),
    };
    let mut marks = text.iter().filter(|byte| !byte.is_ascii_whitespace());
    let arrays = match (has_lines, marks.next(), marks.next()) {
        (true, Some(b'{'), _) | (false, Some(b'['), Some(b'{')) => {
            "**{k: [r[k] for r in d] for k in d[0]}"
        }
        (false, Some(b'{'), _) => "**d",
        _ => "topk_idx=d",
    };
    convert(what, "", &format!("import json; d = {load}; np.savez(sys.argv[2], {arrays})"), path)
}

/// `None` unless one of the first lines is a row of numbers. The lines before it are skipped.
fn explain_table(text: &[u8], path: &Path) -> Option<Error> {
    let start = String::from_utf8_lossy(&text[..text.len().min(1 << 16)]);
    let start = start.replace("\r\n", "\n");
    let lines: Vec<_> = start.split(['\n', '\r']).take(20).collect();
    let is_row = |line: &&str| {
        let mut cells =
            line.split([',', ';', '|', '"', ' ', '\t']).filter(|cell| !cell.is_empty()).peekable();
        cells.peek().is_some() && cells.all(|cell| cell.parse::<f64>().is_ok())
    };
    // pandas writes its index as a first column, under a header whose first cell is empty.
    let has_index = lines[0].starts_with(',') && lines[0].contains(|c: char| c.is_alphanumeric());
    let first = usize::from(has_index);
    let skipped = first + lines[first..].iter().position(is_row)?;
    let program = format!(
        r#"import re; rows = [re.sub("[,;|\"]", " ", l) for l in open(sys.argv[1], encoding="utf-8-sig", errors="replace")]; np.savez(sys.argv[2], topk_idx=np.loadtxt(rows, ndmin=2, skiprows={skipped})[:, {first}:].astype(int))"#
    );
    let note = format!(
        " It takes the ids to begin at line {} and column {}, and every later column to be a top-k \
         slot; edit it if that is wrong.",
        skipped + 1,
        first + 1
    );
    Some(convert("CSV or another table in text", &note, &program, path))
}

/// `program` is Python without single quotes. It reads `sys.argv[1]`, and writes `sys.argv[2]`.
fn convert(what: &str, note: &str, program: &str, path: &Path) -> Error {
    let path = path.display();
    let [from, to] = [format!("{path}"), format!("{path}.npz")]
        .map(|word| format!("'{}'", word.replace('\'', r"'\''")));
    anyhow!(
        "it is {what}, {NO_READER}. This line converts it to {path}.npz.{note}\n  \
         python3 -c 'import sys, numpy as np; {program}' {from} {to}"
    )
}
