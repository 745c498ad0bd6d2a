//! Reading the rows of each expert from an `.npy` file.

use std::borrow::Cow;
use std::fs;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::array::Array;
use super::layers::Layer;
use super::{PartFlags, npy};
use crate::memory;
use crate::options::from_shell;

/// The file has one array, of `[experts]` or `[layers, experts]` numbers.
pub fn counts(path: &Path, flags: &PartFlags) -> Result<Vec<f64>> {
    let file = from_shell(path);
    memory::check_host("reading it", fs::metadata(&file)?.len() as f64)?;
    let bytes = fs::read(file)?;
    ensure!(bytes.starts_with(npy::MAGIC), "it is not an .npy file; save the counts with np.save");
    let mut data = &bytes[..];
    let header = npy::read_header(&mut data, "it".to_owned(), Box::new(|| Ok(Cow::default())))?;
    let rest = data.len() - header.check_size(data.len())?;
    ensure!(
        rest == 0,
        "{rest} bytes follow its first array; save the sum of all counts as one array"
    );
    let (layers, experts) = match header.shape[..] {
        [experts] => (1, experts),
        [layers, experts] => (layers, experts),
        _ => bail!("its shape is {:?}, not [experts] or [layers, experts]", header.shape),
    };
    let Some(index) = flags.layer.or((layers == 1).then_some(0)) else {
        bail!("it has {layers} layers; choose one with --layer");
    };
    ensure!(index < layers, "--layer is {index}, counted from 0, but it has {layers} layers");

    // The counts of a layer are read like the ids of a layer that has one token.
    let layer = Some(Layer { index, count: layers, axis: 0 });
    let array = Array {
        shape: vec![layers, 1, experts],
        load: Box::new(|| Ok(Cow::Borrowed(data))),
        ..header
    };
    let (mut integers, mut floats) = (Vec::new(), Vec::new());
    match array.has_integers() {
        true => array.append_integers(layer, &mut integers)?,
        false => array.append_floats(layer, &mut floats)?,
    }
    Ok(integers
        .into_iter()
        .map(|rows| rows as f64)
        .chain(floats.into_iter().map(f64::from))
        .collect())
}
