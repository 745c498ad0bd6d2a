//! A messenger for tests of what one rank does in a set-up, without its peers.

use std::collections::VecDeque;
use std::time::{Duration, Instant};
use std::{io, thread};

use ferry_core::Blame;
use parking_lot::Mutex;

use crate::messenger::{Departure, Message, Messenger};

/// One rank's connection to rank 0. What the rank sends is dropped, except for its departure.
#[derive(Default)]
pub(crate) struct MockMessenger {
    /// Rank 0's messages, each with the time at which it arrives.
    pub(crate) arrivals: Mutex<VecDeque<(Instant, Message)>>,
    pub(crate) is_cut: bool,
    /// What `check_blame` returns in place of any accusation.
    pub(crate) correction: Option<Blame>,
    pub(crate) sent_departure: Mutex<Option<Departure>>,
}

impl Messenger for MockMessenger {
    fn send(&self, _: usize, _: &Message) -> io::Result<()> {
        Ok(())
    }

    fn sending_to(&self) -> Vec<usize> {
        Vec::new()
    }

    fn receive(&self, _: &[usize], timeout: Duration) -> io::Result<Vec<(usize, Message)>> {
        thread::sleep(timeout);
        let next = self.arrivals.lock().pop_front_if(|next| next.0 <= Instant::now());
        Ok(Vec::from_iter(next.map(|(_, message)| (0, message))))
    }

    fn departure(&self) -> io::Result<Option<(usize, Departure)>> {
        Ok(None)
    }

    fn interrupt(&self) {}

    fn send_departure(&self, _: &[usize], departure: &Departure) {
        *self.sent_departure.lock() = Some(departure.clone());
    }

    fn check_blame(&self, blame: Blame) -> Blame {
        self.correction.clone().unwrap_or(blame)
    }

    fn is_cut(&self, _: usize) -> bool {
        self.is_cut
    }
}
