//! The format of a put on a stream, and its parser, which does no I/O.
//!
//! A frame is a header followed by the put's bytes. The header has `PUT` or `IN_ORDER`, the signal
//! in 4 bytes, and the destination offset and the length in 8 each, all little-endian.

use std::ops::Range;

use crate::driver::Put;

const PUT: [u8; 4] = *b"put\n";
const IN_ORDER: [u8; 4] = *b"all\n";
pub const HEADER_BYTES: usize = 24;

pub fn header(put: &Put) -> [u8; HEADER_BYTES] {
    let mut header = [0; HEADER_BYTES];
    header[..4].copy_from_slice(if put.is_in_order { &IN_ORDER } else { &PUT });
    header[4..8].copy_from_slice(&put.signal.to_le_bytes());
    header[8..16].copy_from_slice(&put.to.to_le_bytes());
    header[16..].copy_from_slice(&put.bytes.to_le_bytes());
    header
}

/// A put whose last byte has been read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    pub signal: u32,
    pub is_in_order: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Parsed<'a> {
    /// Bytes to store at this offset of wire memory. The range has been checked.
    Bytes(u64, &'a [u8]),
    Signal(Arrival),
}

#[derive(Debug)]
pub struct Parser {
    wire_bytes: u64,
    header: Vec<u8>,
    /// The put whose header has been read: where its missing bytes belong, and its signal.
    current: Option<(Range<u64>, Arrival)>,
}

impl Parser {
    pub fn new(wire_bytes: u64) -> Self {
        Self { wire_bytes, header: Vec::with_capacity(HEADER_BYTES), current: None }
    }

    /// The range of wire memory in which the stream's next bytes belong. It is empty if a header is
    /// next.
    pub fn missing(&self) -> Range<u64> {
        self.current.as_ref().map_or(0..0, |(range, _)| range.clone())
    }

    /// Notes that the caller has stored the first `count` missing bytes itself. Returns the put's
    /// arrival if none is missing any more.
    pub fn skip(&mut self, count: u64) -> Option<Arrival> {
        self.current.as_mut()?.0.start += count;
        self.current.take_if(|(range, _)| range.is_empty()).map(|(_, signal)| signal)
    }

    /// Parses the stream's next bytes, wherever they are cut. After an error the stream must be
    /// dropped.
    pub fn feed<'a>(
        &mut self,
        mut bytes: &'a [u8],
        mut take: impl FnMut(Parsed<'a>),
    ) -> Result<(), String> {
        while !bytes.is_empty() {
            let Range { start, end } = self.missing();
            let wanted = if self.current.is_some() {
                end - start
            } else {
                (HEADER_BYTES - self.header.len()) as u64
            };
            let now;
            (now, bytes) = bytes.split_at(wanted.min(bytes.len() as u64) as usize);
            let stored = if self.current.is_some() {
                take(Parsed::Bytes(start, now));
                now.len() as u64
            } else {
                self.read_header(now).map(|()| 0)?
            };
            self.skip(stored).into_iter().for_each(|signal| take(Parsed::Signal(signal)));
        }
        Ok(())
    }

    fn read_header(&mut self, bytes: &[u8]) -> Result<(), String> {
        self.header.extend_from_slice(bytes);
        let &[first, to, length] = self.header.as_chunks::<8>().0 else { return Ok(()) };
        let (to, length) = (u64::from_le_bytes(to), u64::from_le_bytes(length));
        let is_in_order = first[..4] == IN_ORDER;
        if first[..4] != PUT && !is_in_order {
            return Err(format!("a frame that begins with {:02x?}", &first[..4]));
        }
        let Some(end) = to.checked_add(length).filter(|&end| end <= self.wire_bytes) else {
            return Err(format!(
                "a put of {length} bytes at {to}, and wire memory has {}",
                self.wire_bytes
            ));
        };
        self.header.clear();
        self.current = Some((
            to..end,
            Arrival { signal: (u64::from_le_bytes(first) >> 32) as u32, is_in_order },
        ));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const WIRE: u64 = 64;

    /// The memory as each signal found it, and whether the stream was well formed.
    fn parse(stream: &[u8], step: usize) -> (Vec<(u32, Vec<u8>)>, bool) {
        let (mut parser, mut memory, mut seen) =
            (Parser::new(WIRE), vec![0; WIRE as usize], Vec::new());
        let mut take = |parsed| match parsed {
            Parsed::Bytes(offset, bytes) => {
                memory[offset as usize..][..bytes.len()].copy_from_slice(bytes)
            }
            Parsed::Signal(arrival) => seen.push((arrival.signal, memory.clone())),
        };
        let is_good = stream.chunks(step).all(|chunk| parser.feed(chunk, &mut take).is_ok());
        (seen, is_good)
    }

    fn frame(signal: u32, to: u64, bytes: u64) -> Vec<u8> {
        header(&Put { to, bytes, signal, ..Put::default() }).to_vec()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(4),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn puts_arrive_whole_however_the_stream_is_cut(
            puts in vec((any::<u32>(), 0..=32_usize, vec(any::<u8>(), 0..=32)), 0..6),
            step in 1..100_usize,
        ) {
            let (mut stream, mut memory, mut expected) = (Vec::new(), vec![0; WIRE as usize], Vec::new());
            for (signal, to, bytes) in puts {
                stream.extend([frame(signal, to as u64, bytes.len() as u64), bytes.clone()].concat());
                memory[to..][..bytes.len()].copy_from_slice(&bytes);
                expected.push((signal, memory.clone()));
            }
            prop_assert_eq!(parse(&stream, step), (expected, true));
        }

        #[test]
        fn arbitrary_bytes_stay_in_bounds_and_mean_the_same_however_they_are_cut(
            parts in vec(prop_oneof![
                vec(any::<u8>(), 0..40),
                (0..80_u64, 0..40_u64).prop_map(|(to, bytes)| frame(1, to, bytes)),
                any::<(u64, u64)>().prop_map(|(to, bytes)| frame(1, to, bytes)),
            ], 0..8),
            step in 1..100_usize,
        ) {
            prop_assert_eq!(parse(&parts.concat(), step), parse(&parts.concat(), 1000));
        }

        #[test]
        fn a_put_out_of_bounds_is_refused_before_any_of_it_is_stored(
            to in prop_oneof![0..100_u64, u64::MAX - 50..=u64::MAX],
            bytes in 0..100_u64,
        ) {
            let is_inside = u128::from(to) + u128::from(bytes) <= WIRE.into();
            let (seen, is_good) = parse(&[frame(1, to, bytes), vec![1; bytes as usize]].concat(), 7);
            prop_assert_eq!((seen.len(), is_good), (usize::from(is_inside), is_inside));
        }
    }
}
