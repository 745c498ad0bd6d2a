//! The link against sockets whose other ends the test holds.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use ferry_executor::{Device, WireMemory};
use googletest::prelude::*;

use super::Tcp;
use crate::doorbell::Doorbell;
use crate::driver::{Driver, Event, Put};
use crate::tcp::frame;
use crate::wire::HostWire;

/// A link with 8 bytes of wire memory, a stream to each of `peers`, and their other ends.
fn link_to(peers: [usize; 2]) -> io::Result<(Tcp, [TcpStream; 2])> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let theirs = peers.map(|_| TcpStream::connect(listener.local_addr().unwrap()).unwrap());
    let ours = peers.map(|peer| (peer, listener.accept().unwrap().0));
    ours.iter().try_for_each(|(_, stream)| stream.set_nonblocking(true))?;
    let wire = HostWire::new(WireMemory::on_host(&Device::cpu(), 8).unwrap());
    Ok((Tcp::new(wire, ours.into(), &Doorbell::new()?)?, theirs))
}

/// Polls until there are `count` events, and a little longer.
fn events(link: &mut Tcp, count: usize) -> Vec<Event> {
    let (mut events, doorbell) = (Vec::new(), link.doorbell.clone());
    for _ in 0..100 {
        link.poll(&mut events);
        link.wait(&doorbell, Duration::from_millis(if events.len() < count { 100 } else { 0 }));
    }
    events
}

fn rows_at(to: u64) -> Vec<u8> {
    [&frame::header(&Put { to, bytes: 4, signal: 9, ..Put::default() })[..], b"rows"].concat()
}

#[gtest]
fn a_malformed_connection_is_dropped_and_harms_nothing() -> io::Result<()> {
    let (mut link, mut theirs) = link_to([0, 1])?;
    theirs[0].write_all(&rows_at(5))?;
    theirs[1].write_all(&rows_at(1))?;
    let cause = ends_with("broke: it sent a put of 4 bytes at 5, and wire memory has 8");
    expect_that!(
        events(&mut link, 2),
        unordered_elements_are![
            eq(&Event::Arrived { peer: 1, signal: 9 }),
            pat!(Event::Broken { peer: eq(&0), cause: cause })
        ]
    );
    expect_eq!(link.wire.read(0..8), b"\0rows\0\0\0");
    expect_eq!(theirs[0].read(&mut [0])?, 0);
    Ok(())
}

#[gtest]
fn a_put_in_order_overtakes_nothing_on_another_stream() -> io::Result<()> {
    let (mut link, mut theirs) = link_to([4, 4])?;
    let in_order = Put { peer: 4, signal: 2, is_in_order: true, ..Put::default() };
    theirs[0].write_all(&frame::header(&in_order))?;
    expect_eq!(events(&mut link, 0), []);
    theirs[1].write_all(&[rows_at(0), frame::header(&in_order).into()].concat())?;
    expect_eq!(events(&mut link, 2), [9, 2].map(|signal| Event::Arrived { peer: 4, signal }));

    link.post(in_order);
    expect_that!(events(&mut link, 1), contains(eq(&Event::Sent(0))));
    for (mut stream, is_last) in theirs.into_iter().zip([false, true]) {
        let mut header = [0; frame::HEADER_BYTES];
        stream.read_exact(&mut header)?;
        expect_eq!(header, frame::header(&in_order));
        drop(stream);
        expect_eq!(events(&mut link, 1), [Event::Ended { peer: 4, is_last }]);
    }
    Ok(())
}
