//! The proxy: the thread that passes a rank's puts to the link's driver, and raises the signals of
//! the puts that arrive. It does the I/O, and `machine.rs` makes the decisions.
//! `proxied.rs` starts it when a link opens.

use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, io};

use ferry_bootstrap::Departure;
use ferry_executor::{Waker, WireMemory};

use crate::affinity;
use crate::doorbell::Doorbell;
use crate::driver::{Driver, Event};
use crate::machine::{Action, Config, Machine};
use crate::proxy_queue::ProxyQueue;

/// How long a closed group's last puts may take to leave.
const GRACE: Duration = Duration::from_secs(2);
/// A spinning proxy yields this often, in case it shares its core.
const SPINS_PER_YIELD: u32 = 256;

/// What a link reports to its group. The proxy thread calls it, so neither method may block.
pub trait Observer: Send + Sync {
    /// `peer` has left, and all that it sent has arrived.
    fn peer_gone(&self, peer: usize);

    /// The link has lost puts. `peer` is given if only the puts to or from that rank are affected.
    fn link_failed(&self, peer: Option<usize>, cause: String);
}

/// What other threads tell the proxy.
enum Order {
    Departure {
        peer: usize,
        departure: Departure,
    },
    /// End once the posted puts have been sent, or after this time.
    Stop(Duration),
}

/// Lets the group and the control channel talk to a proxy. It does not keep the proxy running.
#[derive(Clone)]
pub struct ProxyHandle {
    orders: Sender<Order>,
    doorbell: Doorbell,
    queue: ProxyQueue,
    peers: Arc<[usize]>,
    bottleneck: Arc<AtomicUsize>,
}

impl ProxyHandle {
    /// Tells the proxy that a peer has left. The proxy calls [`Observer::peer_gone`] once that
    /// peer's last puts have arrived. Returns false if the proxy has ended or is not connected to
    /// the peer.
    pub fn peer_left(&self, peer: usize, departure: Departure) -> bool {
        self.peers.contains(&peer) && self.order(Order::Departure { peer, departure })
    }

    /// Whether every put that is posted has left.
    pub fn is_idle(&self) -> bool {
        self.queue.is_empty()
    }

    /// The peer of the oldest put that has not left.
    pub fn bottleneck(&self) -> Option<usize> {
        self.bottleneck.load(Ordering::Relaxed).checked_sub(1)
    }

    fn order(&self, order: Order) -> bool {
        self.orders.send(order).map(|()| self.doorbell.ring()).is_ok()
    }
}

/// The running thread. Dropping it ends the thread once the posted puts have been sent, or after
/// two seconds.
pub struct Proxy {
    handle: ProxyHandle,
    thread: Option<JoinHandle<()>>,
}

/// The state that moves to the proxy thread.
pub(crate) struct Parts {
    pub rank: usize,
    pub config: Config,
    pub driver: Box<dyn Driver>,
    pub queue: ProxyQueue,
    pub wire: WireMemory,
    pub doorbell: Doorbell,
    pub waker: Option<Waker>,
    pub observer: Arc<dyn Observer>,
}

impl Proxy {
    /// Starts the thread, on `cores` if they are given.
    pub(crate) fn start(parts: Parts, cores: Option<String>) -> io::Result<Self> {
        let (orders, received) = mpsc::channel();
        let (doorbell, queue) = (parts.doorbell.clone(), parts.queue.clone());
        let (peers, bottleneck) =
            (parts.config.peers.clone().into(), Arc::<AtomicUsize>::default());
        let handle = ProxyHandle { orders, doorbell, queue, peers, bottleneck: bottleneck.clone() };
        let thread = thread::Builder::new().name("ferry-proxy".to_owned()).spawn(move || {
            cores.iter().for_each(|cores| affinity::move_to(cores));
            // By default a nap may last 50 µs longer than it was asked to.
            let _ = rustix::thread::set_current_timer_slack(NonZero::new(1000));
            parts.serve(&received, &bottleneck);
        })?;
        Ok(Self { handle, thread: Some(thread) })
    }

    /// A handle for other threads.
    pub fn handle(&self) -> ProxyHandle {
        self.handle.clone()
    }

    /// Ends the thread without waiting for its puts.
    pub fn abandon(self) {
        self.handle.order(Order::Stop(Duration::ZERO));
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.handle.order(Order::Stop(GRACE));
        // A panic has been printed, and raising it again in a drop could abort.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Parts {
    fn serve(mut self, orders: &Receiver<Order>, bottleneck: &AtomicUsize) {
        let mut machine = Machine::new(self.config.clone(), Instant::now());
        let (mut events, mut stop_at, mut spins) = (Vec::new(), None, 0);
        loop {
            let now = Instant::now();
            loop {
                match orders.try_recv() {
                    Ok(Order::Departure { peer, departure }) => {
                        machine.handle_departure(peer, &departure, now)
                    }
                    Ok(Order::Stop(grace)) => stop_at = stop_at.or(Some(now + grace)),
                    Err(TryRecvError::Empty | TryRecvError::Disconnected) => break,
                }
            }
            while let Some(command) = self.next_command(&machine) {
                machine.handle_command(&command, now);
            }
            self.act(&mut machine);

            self.driver.poll(&mut events);
            let is_quiet = events.is_empty();
            if is_quiet {
                machine.handle_quiet(now);
            } else if events.iter().any(|event| matches!(event, Event::Arrived { .. }))
                && let Err(error) = self.wire.make_visible()
            {
                events.retain(|event| !matches!(event, Event::Arrived { .. }));
                self.observer.link_failed(None, error.to_string());
            }
            events.drain(..).for_each(|event| machine.handle_event(event, now));
            self.act(&mut machine);

            bottleneck.store(machine.bottleneck().map_or(0, |peer| peer + 1), Ordering::Relaxed);
            if stop_at.is_some_and(|end| now >= end || self.queue.is_empty()) {
                return;
            }
            let sleep_limit =
                machine.sleep_limit(now).min(stop_at.map_or(Duration::MAX, |end| end - now));
            if is_quiet && !sleep_limit.is_zero() {
                self.queue.set_sleeping(true);
                if self.next_command(&machine).is_none() {
                    self.driver.wait(&self.doorbell, sleep_limit);
                }
                self.queue.set_sleeping(false);
            } else if is_quiet {
                spins = (spins + 1) % SPINS_PER_YIELD;
                if spins == 0 { thread::yield_now() } else { hint::spin_loop() }
            }
        }
    }

    fn next_command(&self, machine: &Machine) -> Option<ferry_core::abi::Command> {
        self.queue.command(machine.next_command()).filter(|command| machine.accepts(command))
    }

    fn act(&mut self, machine: &mut Machine) {
        let wake = |peer| self.waker.iter().for_each(|waker| waker.wake(peer));
        while let Some(action) = machine.poll_action() {
            match action {
                Action::Post(put) => self.driver.post(put),
                Action::Raise { peer, signal } => {
                    self.queue
                        .raise(signal)
                        .unwrap_or_else(|cause| self.observer.link_failed(None, cause));
                    wake(peer);
                }
                Action::Complete(count) => {
                    self.queue.complete(count);
                    wake(self.rank);
                }
                Action::Gone(peer) => {
                    self.observer.peer_gone(peer);
                    wake(peer);
                }
                Action::Broken { peer, cause } => self.observer.link_failed(Some(peer), cause),
                Action::Fail(cause) => self.observer.link_failed(None, cause),
            }
        }
    }
}
