//! Picking the ids and the weights from arrays that have names.

use anyhow::{Result, bail, ensure};

use super::Contents;
use super::array::Array;

pub const IDS: &str = "topk_idx";
pub const WEIGHTS: &str = "topk_weights";

/// Removes the array that is called `name`.
fn take<'a>(arrays: &mut Vec<Array<'a>>, name: &str) -> Option<Array<'a>> {
    arrays.iter().position(|array| array.name == name).map(|index| arrays.remove(index))
}

/// Picks the ids that are called `name`. `noun` is the format's word for an array.
pub fn pick<'a>(mut arrays: Vec<Array<'a>>, name: &str, noun: &str) -> Result<Contents<'a>> {
    const MOST_NAMES: usize = 12;
    let Some(ids) = take(&mut arrays, name) else {
        let names: Vec<_> = arrays.iter().take(MOST_NAMES).map(|array| &array.name).collect();
        let more = match arrays.len() - names.len() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        bail!("it has no {noun} named {name}, only {names:?}{more}; choose the ids with --array");
    };
    ids.check_ids(Some(name))?;
    let weights = take(&mut arrays, WEIGHTS);
    if let Some(weights) = &weights {
        ensure!(
            weights.shape == ids.shape,
            "{WEIGHTS} has the shape {:?}, and {name} {:?}",
            weights.shape,
            ids.shape
        );
    }
    Ok(Contents {
        ids: vec![ids],
        weights: weights.into_iter().collect(),
        name: (name != IDS).then(|| name.to_owned()),
        ..Contents::default()
    })
}
