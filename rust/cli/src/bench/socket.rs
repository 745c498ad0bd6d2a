//! What plain TCP sockets do between the same ranks, as the baseline of the TCP link.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ferry::Link;

use super::measurement::{Baseline, Measured};
use super::timing::median;
use crate::machine::Rank;
use crate::workload::Shape;

const BUFFER_BYTES: usize = 1 << 20;
const STREAM_BYTES: usize = 128 * BUFFER_BYTES;
const STREAMS: usize = 5;
const ROUND_TRIPS: usize = 1000;
const SOCKET_TIMEOUT: Duration = Duration::from_secs(60);

/// Adds the baseline to `measured` if the group's link is TCP. All ranks call it together.
pub fn with_baseline(rank: &mut Rank, shape: &Shape, measured: Measured) -> Result<Measured> {
    let is_tcp = rank.group.link() == Some(Link::Tcp);
    Ok(Measured {
        socket: is_tcp.then(|| measure(rank, shape.dispatched_bytes())).transpose()?,
        ..measured
    })
}

/// All ranks get the same result.
fn measure(rank: &mut Rank, token_bytes: usize) -> Result<Baseline> {
    let (own, nodes) = (rank.group.rank(), rank.group.nodes());
    let count = nodes.iter().max().map_or(1, |last| last + 1);
    let ranks_by_node: Vec<Vec<usize>> = (0..count)
        .map(|node| (0..nodes.len()).filter(|&rank| nodes[rank] == node).collect())
        .collect();
    let partner = |rank: usize| {
        let next = &ranks_by_node[(nodes[rank] + 1) % count];
        next[ranks_by_node[nodes[rank]].partition_point(|&other| other < rank) % next.len()]
    };
    let peers: Vec<usize> =
        (0..nodes.len()).filter(|&peer| peer == partner(own) || partner(peer) == own).collect();
    let streams = rank.bootstrap.connect(&peers)?;
    let stream_to =
        |peer: usize| streams.iter().find(|stream| stream.0 == peer).map(|stream| &stream.1);

    let one_way_us = match own {
        0 => stream_to(partner(0)).map(|stream| ping(stream, token_bytes, true)),
        _ if own == partner(0) => stream_to(0).map(|stream| ping(stream, token_bytes, false)),
        _ => None,
    };
    let one_way_us =
        rank.bootstrap.all_gather(&one_way_us.transpose().context("a plain socket failed")?)?[0];

    let incoming: Vec<&TcpStream> =
        streams.iter().filter(|stream| partner(stream.0) == own).map(|stream| &stream.1).collect();
    let outgoing = stream_to(partner(own)).expect("a partner is a peer");
    for (_, stream) in &streams {
        stream.set_nonblocking(false)?;
        stream
            .set_read_timeout(Some(SOCKET_TIMEOUT))
            .and_then(|()| stream.set_write_timeout(Some(SOCKET_TIMEOUT)))?;
    }
    let mut sample = |_| {
        rank.barrier()?;
        let seconds = stream(outgoing, &incoming).context("a plain socket failed")?;
        Ok(STREAM_BYTES as f64
            / 1e9
            / rank.bootstrap.all_gather(&seconds)?.into_iter().fold(0.0, f64::max))
    };
    let stream_gbps = median((0..STREAMS).map(&mut sample).collect::<Result<_>>()?);
    Ok(Baseline { stream_gbps, one_way_us: one_way_us.expect("rank 0 has measured it") })
}

/// The seconds that it takes, with a thread for each direction of each connection.
fn stream(mut outgoing: &TcpStream, incoming: &[&TcpStream]) -> io::Result<f64> {
    let (start, turns) = (Instant::now(), 0..STREAM_BYTES / BUFFER_BYTES);
    thread::scope(|scope| {
        let receive = |mut stream: &TcpStream| {
            let mut buffer = vec![0; BUFFER_BYTES];
            turns.clone().try_for_each(|_| stream.read_exact(&mut buffer))
        };
        let readers = (incoming.iter())
            .map(|stream| thread::Builder::new().spawn_scoped(scope, move || receive(stream)))
            .collect::<io::Result<Vec<_>>>()?;
        let buffer = vec![1; BUFFER_BYTES];
        turns.clone().try_for_each(|_| outgoing.write_all(&buffer))?;
        readers.into_iter().try_for_each(|reader| reader.join().expect("it does not panic"))
    })?;
    Ok(start.elapsed().as_secs_f64())
}

/// The median of the halves of round trips, in microseconds. The socket does not block.
fn ping(mut stream: &TcpStream, bytes: usize, begins: bool) -> io::Result<f64> {
    let mut buffer = vec![1; bytes];
    let mut transfer = |sends: bool| {
        let (start, mut done) = (Instant::now(), 0);
        while done < bytes {
            match if sends {
                stream.write(&buffer[done..])
            } else {
                stream.read(&mut buffer[done..])
            } {
                Ok(0) => return Err(io::Error::from(ErrorKind::UnexpectedEof)),
                Ok(count) => done += count,
                Err(error)
                    if error.kind() != ErrorKind::WouldBlock
                        || start.elapsed() > SOCKET_TIMEOUT =>
                {
                    return Err(error);
                }
                // The other end may be waiting for this core.
                Err(_) if start.elapsed() > Duration::from_micros(200) => thread::yield_now(),
                Err(_) => {}
            }
        }
        Ok(())
    };
    let round_trip = |_| {
        let start = Instant::now();
        transfer(begins).and_then(|()| transfer(!begins))?;
        Ok(start.elapsed().as_secs_f64() * 1e6 / 2.0)
    };
    Ok(median((0..ROUND_TRIPS).map(round_trip).collect::<io::Result<_>>()?))
}
