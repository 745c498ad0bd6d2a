//! How a new process gets connected to a running group, in the place of a masked rank.
//!
//! ```text
//! applicant                   the rank that invited it              all members
//!   proves the secret  ---->  its door
//!                      <----  the group's settings
//!   checks them, allocates its memory, and listens
//!   Application        ---->
//!                             in a meeting:  the applications  ---->
//!                      <----  Summons
//!                      <-----------------------------------------  each connects to it
//!                      <----  whether all have
//! ```
//!
//! The members do nothing until the application has come, so they never wait for a process to
//! start. A vote to unmask the newcomer follows, and then a recovery's set-up.

mod applicant;
mod door;
mod invitation;
mod members;

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use ferry_membership::{History, Ranks};
use rustix::net::SocketAddrAny;
use serde::{Deserialize, Serialize};

pub use self::applicant::{Applicant, is_invited};
pub(crate) use self::door::Door;
pub(crate) use self::invitation::Invitation;
pub use self::members::Arrivals;
use crate::host::Place;
use crate::sockets::address;

/// How long the members and the newcomers have to connect to each other. The group pauses
/// meanwhile.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// Says that a process is ready to be admitted, and where it listens.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Application {
    rank: usize,
    place: Place,
    address: SocketAddr,
    /// The name from which its Unix socket's address is derived.
    local_name: String,
}

impl Application {
    /// The address for a rank at `place`. Ranks with the same place must be able to pass
    /// descriptors.
    fn address_from(&self, place: &Place) -> io::Result<SocketAddrAny> {
        match self.place == *place {
            true => address::on_this_host(&self.local_name, self.rank),
            false => Ok(self.address.into()),
        }
    }
}

/// Tells an applicant that the members are connecting to it.
#[derive(Debug, Serialize, Deserialize)]
struct Summons {
    /// The name that the handshakes of those connections cover.
    name: String,
    /// All that are admitted together, in the order of their ranks.
    newcomers: Vec<Application>,
    /// Where each rank runs, the newcomers included.
    places: Vec<Place>,
    history: History,
}

impl Summons {
    fn ranks(&self) -> Ranks {
        self.newcomers.iter().map(|newcomer| newcomer.rank).collect()
    }
}
