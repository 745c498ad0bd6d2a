//! Opening a group's link, with the fallback of the automatic choice.

use ferry_bootstrap::Bootstrap;
use ferry_core::Result;

use crate::libfabric;
use crate::provider::{Connection, Refusal, Setup, warn_once};
use crate::table::Link;

/// What a rank keeps of its group's link.
pub struct OpenLink {
    /// The link that was opened, so never [`Link::Auto`].
    pub kind: Link,
    /// This rank's end of it.
    pub connection: Box<dyn Connection>,
}

/// Opens the first link that `choice` allows and that works on every rank. All ranks call it
/// together, with the same `choice`.
pub fn connect(bootstrap: &mut Bootstrap, mut setup: Setup, choice: Link) -> Result<OpenLink> {
    let has_efa = choice == Link::Auto && libfabric::has_any_rank_efa(bootstrap)?;
    let mut candidates = choice.candidates(has_efa).into_iter();
    let mut kind = candidates.next().expect("every choice has a candidate");
    loop {
        match (kind.provider().open(bootstrap, &mut setup), candidates.next()) {
            (Ok(connection), _) => return Ok(OpenLink { kind, connection }),
            (Err(Refusal::Unusable { rank, cause }), Some(next)) => {
                let warning = format!(
                    "using {} between nodes, as {} on rank {rank}: {cause}; \
                     FERRY_LINK={next} chooses that without this warning",
                    next.row().title,
                    kind.row().does_not_work
                );
                warn_once(bootstrap, &warning);
                kind = next;
            }
            (Err(refusal), _) => return Err(refusal.into_error()),
        }
    }
}
