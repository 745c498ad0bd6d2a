//! Reading an `.npz` file, which is a zip archive of `.npy` files, stored or deflated.

use std::borrow::Cow;
use std::io::{Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use npyz::NpyHeader;
use npyz::npz::array_name_from_file_name;
use zip::ZipArchive;

use super::array::Array;
use super::{Contents, foreign, named, npy};
use crate::memory;

/// What every zip archive begins with.
pub const MAGIC: &[u8] = b"PK";

type Archive<'a> = ZipArchive<Cursor<&'a [u8]>>;

/// `name` is `--array`. Without it the ids are `topk_idx`, or else the only array that could be
/// ids, because `np.savez` makes up the names of positional arguments.
pub fn read<'a>(bytes: &'a [u8], path: &Path, name: Option<&str>) -> Result<Contents<'a>> {
    let archive = ZipArchive::new(Cursor::new(bytes))
        .context("it begins as an .npz or another zip archive, but is damaged or cut short")?;
    let members =
        archive.file_names().map(|name| Ok(name?.into_owned())).collect::<Result<Vec<_>>>()?;
    if let Some(index) = members.iter().position(|member| member.ends_with("/data.pkl")) {
        let (mut archive, mut pickle) = (archive.clone(), Vec::new());
        let mut member = archive.by_index(index)?;
        memory::check_host("reading it", member.size() as f64)?;
        member.read_to_end(&mut pickle)?;
        return Err(foreign::explain_torch(&pickle, path));
    }
    let (mut arrays, mut unreadable) = (Vec::new(), Vec::new());
    for (index, member) in members.iter().enumerate() {
        let Some(name) = array_name_from_file_name(member) else { continue };
        match open(&archive, index, name) {
            Ok(array) => arrays.push(array),
            Err(error) => unreadable.push((name, error.context(format!("array {name}")))),
        }
    }

    let has_usual =
        members.iter().any(|member| array_name_from_file_name(member) == Some(named::IDS));
    let candidates: Vec<_> = arrays.iter().filter(|array| array.could_be_ids()).collect();
    let name = match (name, &candidates[..], &arrays[..]) {
        (Some(name), ..) => name,
        _ if has_usual => named::IDS,
        (None, [only], _) => &only.name,
        (None, [], [only]) if unreadable.is_empty() => &only.name,
        _ => named::IDS,
    }
    .to_owned();
    // An array that cannot be read matters only if it is wanted, or if nothing else could be.
    let wanted = [&*name, named::WEIGHTS, "num_experts", "hidden"];
    let is_needed = |name: &str| candidates.is_empty() || wanted.contains(&name);
    if let Some((_, error)) = unreadable.into_iter().find(|(name, _)| is_needed(name)) {
        return Err(error);
    }
    ensure!(
        !arrays.is_empty(),
        "it is a zip archive without .npy files; if it is a spreadsheet, save it as CSV, for which \
         this command gives a line that converts it"
    );
    // An array of hidden states may well be called `hidden`, so only single numbers count.
    let number = |name: &str| {
        let is_number =
            |array: &&Array| array.name == name && array.shape.iter().all(|&size| size == 1);
        arrays.iter().find(is_number).map(Array::number).transpose()
    };
    let (experts, hidden) = (number("num_experts")?, number("hidden")?);
    Ok(Contents { experts, hidden, ..named::pick(arrays, &name, "array")? })
}

/// Reads only the header of a member.
fn open<'a>(archive: &Archive<'a>, index: usize, name: &str) -> Result<Array<'a>> {
    let (own, context) = (archive.clone(), format!("array {name}"));
    let load = move || inflate(own.clone(), index).map(Cow::Owned).context(context.clone());
    let mut archive = archive.clone();
    let member = archive.by_index(index)?;
    npy::read_header(member, name.to_owned(), Box::new(load))
}

/// The data of a member. Reading to its end also checks its CRC.
fn inflate(mut archive: Archive, index: usize) -> Result<Vec<u8>> {
    let mut member = archive.by_index(index)?;
    memory::check_host("reading it", member.size() as f64)?;
    let mut data = Vec::with_capacity(member.size() as usize);
    NpyHeader::from_reader(&mut member)?;
    member.read_to_end(&mut data).context("it is damaged")?;
    Ok(data)
}
