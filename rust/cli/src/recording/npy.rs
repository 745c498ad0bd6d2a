//! Reading an `.npy` file. Each `np.save` to an open file appends an array, so it may have several.

use std::borrow::Cow;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};

use super::array::{Array, Element, Kind, Load};
use super::{Contents, named};

pub const MAGIC: &[u8] = b"\x93NUMPY";

/// Reads a header, and leaves `reader` at the data, which `load` is to give.
pub fn read_header<'a>(reader: impl Read, name: String, load: Load<'a>) -> Result<Array<'a>> {
    let header = NpyHeader::from_reader(reader).context("its .npy header is damaged")?;
    let (dtype, shape) = (header.dtype(), header.shape());
    let (kind, is_big_endian) = match &dtype {
        DType::Plain(element) => {
            let kind = match (element.type_char(), element.size_field()) {
                (TypeChar::Int, _) => Kind::Signed,
                (TypeChar::Uint, _) => Kind::Unsigned,
                (TypeChar::Float, 2 | 4 | 8) => Kind::Float,
                _ => Kind::Other,
            };
            (kind, element.endianness() == Endianness::Big)
        }
        _ => (Kind::Other, false),
    };
    // Only an array of Python objects has no size. Its data is a pickle.
    let Some(bytes) = dtype.num_bytes() else {
        bail!(
            "it holds pickled Python objects, as np.save makes of a dict or of arrays of unequal \
             lengths; save one array of integers, such as their np.concatenate"
        );
    };
    Ok(Array {
        name,
        shape: shape.iter().map(|&size| size as usize).collect(),
        element: Element { kind, bytes, is_big_endian, name: dtype.descr() },
        is_column_major: header.order() == Order::Fortran,
        load,
    })
}

/// `name` is `--array`. Without it, all arrays of ids are joined.
pub fn read<'a>(bytes: &'a [u8], name: Option<&str>) -> Result<Contents<'a>> {
    let (mut arrays, mut rest, mut warnings) = (Vec::new(), bytes, Vec::new());
    while !rest.is_empty() {
        let (index, offset) = (arrays.len(), bytes.len() - rest.len());
        let mut data = rest;
        let header = read_header(&mut data, index.to_string(), Box::new(|| Ok(Cow::default())));
        let header = match header {
            Ok(array) => array,
            Err(error) if index == 0 => return Err(error),
            Err(error) => {
                // Padding or a pickled note may end a file, as long as it hides no array.
                let has_more = rest[1..].windows(MAGIC.len()).any(|window| window == MAGIC);
                if has_more {
                    let place = format!(
                        "array {index}, at byte {offset}, cannot be read, and others follow it"
                    );
                    return Err(error.context(place));
                }
                warnings.push(format!(
                    "its last {} bytes are no array of numbers, and are left out",
                    rest.len()
                ));
                break;
            }
        };
        let size = header.check_size(data.len()).map_err(|error| match index {
            0 => error,
            _ => error.context(format!("array {index}, at byte {offset}, is cut short")),
        })?;
        let own;
        (own, rest) = data.split_at(size);
        arrays.push(Array { load: Box::new(move || Ok(Cow::Borrowed(own))), ..header });
        if name == Some(&*index.to_string()) {
            break;
        }
    }
    match name {
        Some(name) => named::pick(arrays, name, "array"),
        None => join(arrays, warnings),
    }
}

/// The first array has ids, and so have the later ones that could. An array of floating-point
/// numbers that follows ids of the same shape has their weights.
fn join(arrays: Vec<Array<'_>>, warnings: Vec<String>) -> Result<Contents<'_>> {
    let subject = (arrays.len() > 1).then_some("array 0");
    arrays[0].check_ids(subject)?;
    let first = arrays[0].shape.clone();
    let (mut contents, mut left_out) = (Contents { warnings, ..Contents::default() }, Vec::new());
    for array in arrays {
        let Contents { ids, weights, .. } = &mut contents;
        let unweighted = ids.get(weights.len()).map(|ids| &ids.shape);
        if array.could_be_ids() {
            ensure!(
                array.shape.len() == first.len() && array.shape.last() == first.last(),
                "its arrays cannot be joined, because array 0 has the shape {first:?} and array {} \
                 has {:?}; choose one with --array",
                array.name,
                array.shape
            );
            ids.push(array);
        } else if array.has_floats() && unweighted == Some(&array.shape) {
            weights.push(array);
        } else {
            left_out.push(array);
        }
    }
    if contents.weights.len() < contents.ids.len() {
        left_out.append(&mut contents.weights);
    }
    if let Some(array) = left_out.first() {
        let others = match left_out.len() {
            1 => String::new(),
            count => format!(", as are {} more", count - 1),
        };
        contents.warnings.push(format!(
            "array {}, which is {:?} of {}, has neither ids nor the weights of all ids, and is left \
             out{others}",
            array.name, array.shape, array.element.name
        ));
    }
    Ok(contents)
}
