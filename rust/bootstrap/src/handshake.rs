//! How the two ends of a new connection prove that they know the group's secret. This module does
//! no I/O on sockets.
//!
//! ```text
//! caller                        listener
//!   hello, hello cross: magic, version, rank, rank count, nonce
//!   proof      ------------->
//!              <-------------   proof, or zeros if the caller's was wrong
//! ```
//!
//! A proof is an HMAC over the prover's role, the group's name and both hellos. The listener proves
//! nothing to a stranger. This exchange must stay the same in every version, since it is how ranks
//! learn that their versions differ.

use hmac::{Hmac, KeyInit, Mac};
use rustix::rand::{GetRandomFlags, getrandom};
use sha2::Sha256;

/// The version of everything that follows the handshake.
pub(crate) const VERSION: u64 = 5;

const MAGIC: [u8; 8] = *b"ferry\0\r\n";
const HELLO_BYTES: usize = 64;
const PROOF_BYTES: usize = 32;

pub(crate) type Nonce = [u8; 32];

pub(crate) fn new_nonce() -> std::io::Result<Nonce> {
    let mut nonce = Nonce::default();
    // Requests of up to 256 bytes are never cut short.
    rustix::io::retry_on_intr(|| getrandom(&mut nonce, GetRandomFlags::empty()))?;
    Ok(nonce)
}

/// What a rank says of itself in its hello.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Identity {
    pub(crate) version: u64,
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
}

impl Identity {
    fn hello(self, nonce: Nonce) -> Vec<u8> {
        let words = [self.version, self.rank as u64, self.ranks as u64].map(u64::to_le_bytes);
        [&MAGIC, words.as_flattened(), &nonce].concat()
    }

    fn from_hello(hello: &[u8]) -> Option<Self> {
        let [MAGIC, version, rank, ranks, ..] = *hello.as_chunks::<8>().0 else { return None };
        let size = |word| usize::try_from(u64::from_le_bytes(word)).ok();
        Some(Self { version: u64::from_le_bytes(version), rank: size(rank)?, ranks: size(ranks)? })
    }

    /// Says why `self` and `peer` cannot be in one group, if so.
    pub(crate) fn disagreement(self, peer: Self) -> Option<String> {
        let (what, ours, theirs) = if self.version != peer.version {
            ("the protocol version", self.version, peer.version)
        } else if self.ranks != peer.ranks {
            ("the number of ranks", self.ranks as u64, peer.ranks as u64)
        } else {
            return None;
        };
        Some(format!(
            "the ranks disagree on {what}: rank {} has {ours}, rank {} has {theirs}",
            self.rank, peer.rank
        ))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Credentials<'a> {
    pub(crate) name: &'a str,
    pub(crate) secret: &'a str,
    pub(crate) identity: Identity,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Caller { callee: usize },
    Listener,
}

/// How a handshake has ended.
#[derive(Debug, PartialEq)]
pub(crate) enum Outcome {
    Proven(Identity),
    /// The other end claimed this rank, and has another secret.
    WrongSecret(usize),
    /// The other end does not speak the protocol, or is not the rank that was called.
    Stranger,
}

/// One end of a handshake. Its user sends what `take_output` returns, and passes what it receives
/// to `feed`.
pub(crate) struct Handshake<'a> {
    credentials: Credentials<'a>,
    role: Role,
    hello: Vec<u8>,
    received: Vec<u8>,
    output: Vec<u8>,
}

impl<'a> Handshake<'a> {
    pub(crate) fn new(credentials: Credentials<'a>, role: Role, nonce: Nonce) -> Self {
        let hello = credentials.identity.hello(nonce);
        Self { credentials, role, output: hello.clone(), hello, received: Vec::new() }
    }

    pub(crate) fn role(&self) -> Role {
        self.role
    }

    /// Whether the other end may already count this one as a peer.
    pub(crate) fn has_sent_proof(&self) -> bool {
        self.role != Role::Listener && self.received.len() >= HELLO_BYTES
    }

    /// The bytes to send now. There may be some even after `feed` has returned an outcome.
    pub(crate) fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.output)
    }

    /// The most bytes that `feed` takes next. What follows the handshake stays unread.
    pub(crate) fn wanted(&self) -> usize {
        let length = self.received.len();
        if length < HELLO_BYTES { HELLO_BYTES - length } else { HELLO_BYTES + PROOF_BYTES - length }
    }

    pub(crate) fn feed(&mut self, bytes: &[u8]) -> Option<Outcome> {
        self.received.extend_from_slice(bytes);
        let (hello, proof) = self.received.split_at_checked(HELLO_BYTES)?;
        let Some(peer) = Identity::from_hello(hello) else { return Some(Outcome::Stranger) };
        match (self.role, proof.len()) {
            // If another rank answered, it could pass a proof on to the real callee, so it gets
            // none.
            (Role::Caller { callee }, _) if peer.rank != callee => Some(Outcome::Stranger),
            (Role::Caller { .. }, 0) => {
                self.output.extend(self.mac(b'C').finalize().into_bytes());
                None
            }
            (Role::Caller { .. }, PROOF_BYTES) => Some(match self.mac(b'L').verify_slice(proof) {
                Ok(()) => Outcome::Proven(peer),
                Err(_) => Outcome::WrongSecret(peer.rank),
            }),
            (Role::Listener, PROOF_BYTES) => {
                if self.mac(b'C').verify_slice(proof).is_err() {
                    self.output.extend([0; PROOF_BYTES]);
                    return Some(Outcome::WrongSecret(peer.rank));
                }
                self.output.extend(self.mac(b'L').finalize().into_bytes());
                Some(Outcome::Proven(peer))
            }
            _ => None,
        }
    }

    fn mac(&self, prover: u8) -> Hmac<Sha256> {
        let (ours, theirs) = (&self.hello[..], &self.received[..HELLO_BYTES]);
        let (caller, listener) =
            if self.role == Role::Listener { (theirs, ours) } else { (ours, theirs) };
        Hmac::new_from_slice(self.credentials.secret.as_bytes())
            .expect("HMAC takes keys of any length")
            .chain_update([prover])
            .chain_update(caller)
            .chain_update(listener)
            .chain_update(self.credentials.name)
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    fn identity(rank: usize) -> Identity {
        Identity { version: VERSION, rank, ranks: 3 }
    }

    fn end(rank: usize, role: Role, secret: &str, nonce: u8) -> Handshake<'_> {
        let credentials = Credentials { name: "group", secret, identity: identity(rank) };
        Handshake::new(credentials, role, [nonce; 32])
    }

    fn caller(secret: &str) -> Handshake<'_> {
        end(2, Role::Caller { callee: 0 }, secret, 1)
    }

    fn deliver(bytes: &[u8], to: &mut Handshake) -> Option<Outcome> {
        bytes.iter().find_map(|&byte| to.feed(&[byte]))
    }

    /// Everything that a caller sends to `listener`.
    fn call(caller: &mut Handshake, listener: &mut Handshake) -> Vec<u8> {
        expect_that!(deliver(&listener.take_output(), caller), none());
        caller.take_output()
    }

    #[gtest]
    fn both_ends_learn_who_the_other_is() {
        let (mut caller, mut listener) = (caller("s"), end(0, Role::Listener, "s", 2));
        let sent = call(&mut caller, &mut listener);
        expect_eq!(deliver(&sent, &mut listener), Some(Outcome::Proven(identity(2))));
        expect_eq!(
            deliver(&listener.take_output(), &mut caller),
            Some(Outcome::Proven(identity(0)))
        );
    }

    #[gtest]
    fn a_caller_with_another_secret_gets_no_proof() {
        let (mut caller, mut listener) = (caller("other"), end(0, Role::Listener, "s", 2));
        let sent = call(&mut caller, &mut listener);
        expect_eq!(deliver(&sent, &mut listener), Some(Outcome::WrongSecret(2)));
        let reply = listener.take_output();
        expect_eq!(reply, [0; PROOF_BYTES]);
        expect_eq!(deliver(&reply, &mut caller), Some(Outcome::WrongSecret(0)));
    }

    #[gtest]
    fn a_proof_holds_for_one_connection_only() {
        let sent = call(&mut caller("s"), &mut end(0, Role::Listener, "s", 2));
        let mut next = end(0, Role::Listener, "s", 3);
        expect_eq!(deliver(&sent, &mut next), Some(Outcome::WrongSecret(2)));
    }

    #[gtest]
    fn a_caller_refuses_an_echo_of_its_own_proof() {
        let mut caller = caller("s");
        let sent = call(&mut caller, &mut end(0, Role::Listener, "s", 2));
        expect_eq!(deliver(&sent[HELLO_BYTES..], &mut caller), Some(Outcome::WrongSecret(0)));
    }

    #[gtest]
    fn a_caller_proves_nothing_to_a_rank_it_did_not_call() {
        let mut caller = caller("s");
        let hello = end(1, Role::Listener, "s", 2).take_output();
        expect_eq!(deliver(&hello, &mut caller), Some(Outcome::Stranger));
        expect_eq!(caller.take_output().len(), HELLO_BYTES);
    }

    #[gtest]
    fn the_proof_covers_every_byte() {
        let sent = call(&mut caller("s"), &mut end(0, Role::Listener, "s", 2));
        for index in 0..sent.len() {
            let mut changed = sent.clone();
            changed[index] ^= 1;
            let outcome = deliver(&changed, &mut end(0, Role::Listener, "s", 2));
            let refused = matches!(outcome, Some(Outcome::Stranger | Outcome::WrongSecret(_)));
            expect_true!(refused, "byte {index}: {outcome:?}");
        }
    }
}
