//! The table of links. Their names, the automatic choice and the doctor's probes all come from it.

use std::fmt;
use std::mem::discriminant;
use std::str::FromStr;

use ferry_core::{Error, Result};

use crate::model::{LinkModel, ModelProvider};
use crate::probe::Demand;
use crate::provider::Provider;
use crate::{libfabric, nvshmem, simulated, tcp, verbs};

/// What carries tokens between nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Link {
    /// [`Link::Verbs`], or [`Link::Libfabric`] on hosts with EFA, if that works on all ranks. Otherwise
    /// [`Link::Tcp`], with one warning.
    #[default]
    Auto,
    /// RDMA over InfiniBand or RoCE.
    Verbs,
    /// TCP, over IPv4 or IPv6.
    Tcp,
    /// Kernels post their own puts through NVSHMEM, which with IBGDA involves no host thread at
    /// all. Each rank must be a process with a GPU, and masking must be off. NVSHMEM's own waits
    /// have no deadline.
    Nvshmem,
    /// For Ferry's own tests: the threads of one process, with puts delayed and reordered by a
    /// seed.
    #[doc(hidden)]
    Simulated(u64),
    /// RDMA through libfabric, for AWS's Elastic Fabric Adapter (EFA).
    Libfabric,
    /// For `ferry bench`: the threads of one process, with puts held to a rate and a latency.
    #[doc(hidden)]
    Model(LinkModel),
}

/// One link of the table.
pub(crate) struct Row {
    /// The link's variant. Its parameters, if it has any, are ignored here.
    link: Link,
    /// The value of `FERRY_LINK` and `--link`, and the link's name in reports.
    pub name: &'static str,
    /// The link's name within a sentence.
    pub title: &'static str,
    /// Says that the link is unusable, in the warning that the automatic choice has passed it over.
    pub does_not_work: &'static str,
    selection: Selection,
    /// Makes the provider, from the variant with its parameters.
    provider: fn(Link) -> Box<dyn Provider>,
}

/// How a link comes to be used.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Selection {
    /// By its name, or by [`Link::Auto`], which tries these links in the order of the table.
    Automatic,
    /// The same, but only if some rank has an EFA device, or only if none has.
    ByEfa(bool),
    /// Only by its name.
    ByName,
    /// Only by its variant, from Rust.
    Hidden,
}

static TABLE: &[Row] = &[
    Row {
        link: Link::Verbs,
        name: "verbs",
        title: "verbs",
        does_not_work: "verbs do not work",
        selection: Selection::ByEfa(false),
        provider: |_| Box::new(verbs::VerbsProvider),
    },
    Row {
        link: Link::Libfabric,
        name: "libfabric",
        title: "libfabric",
        does_not_work: "libfabric does not work",
        selection: Selection::ByEfa(true),
        provider: |_| Box::new(libfabric::LibfabricProvider),
    },
    Row {
        link: Link::Tcp,
        name: "tcp",
        title: "TCP",
        does_not_work: "TCP does not work",
        selection: Selection::Automatic,
        provider: |_| Box::new(tcp::TcpProvider),
    },
    Row {
        link: Link::Nvshmem,
        name: "nvshmem",
        title: "NVSHMEM",
        does_not_work: "NVSHMEM does not work",
        selection: Selection::ByName,
        provider: |_| Box::new(nvshmem::NvshmemProvider),
    },
    Row {
        link: Link::Simulated(0),
        name: "simulated",
        title: "the simulated link",
        does_not_work: "the simulated link does not work",
        selection: Selection::Hidden,
        provider: |link| match link {
            Link::Simulated(seed) => Box::new(simulated::SimulatedProvider { seed }),
            _ => unreachable!("a row gets its own variant"),
        },
    },
    Row {
        link: Link::Model(LinkModel::DEFAULT),
        name: "model",
        title: "the modelled link",
        does_not_work: "the modelled link does not work",
        selection: Selection::Hidden,
        provider: |link| match link {
            Link::Model(model) => Box::new(ModelProvider(model)),
            _ => unreachable!("a row gets its own variant"),
        },
    },
];

impl Link {
    /// The link's row. [`Link::Auto`] has none.
    pub(crate) fn row(self) -> &'static Row {
        let row = TABLE.iter().find(|row| discriminant(&row.link) == discriminant(&self));
        row.expect("every link has a row")
    }

    pub(crate) fn provider(self) -> Box<dyn Provider> {
        (self.row().provider)(self)
    }

    /// The links to try for this choice, the most preferred first.
    pub(crate) fn candidates(self, has_efa: bool) -> Vec<Self> {
        let suits =
            |row: &&Row| [Selection::Automatic, Selection::ByEfa(has_efa)].contains(&row.selection);
        match self {
            Self::Auto => TABLE.iter().filter(suits).map(|row| row.link).collect(),
            chosen => vec![chosen],
        }
    }

    fn name(self) -> &'static str {
        if self == Self::Auto { "auto" } else { self.row().name }
    }
}

fn named_rows() -> impl Iterator<Item = &'static Row> {
    TABLE.iter().filter(|row| row.selection != Selection::Hidden)
}

/// The choices that have a name.
fn named_links() -> impl Iterator<Item = Link> {
    [Link::Auto].into_iter().chain(named_rows().map(|row| row.link))
}

/// The values that `FERRY_LINK` and `--link` take.
pub fn link_names() -> Vec<&'static str> {
    named_links().map(Link::name).collect()
}

/// [`link_names`] as a phrase for an error message, such as "auto, verbs or tcp".
pub fn link_choices() -> String {
    let names = link_names();
    let (last, others) = names.split_last().expect("there are links");
    format!("{} or {last}", others.join(", "))
}

/// Each link that a user can name, in order of preference, with its provider and with how much a
/// job that has chosen `choice` depends on it. `ferry doctor` probes them all.
pub fn providers(choice: Link) -> impl Iterator<Item = (Link, Box<dyn Provider>, Demand)> {
    let has_chosen_automatic =
        [false, true].iter().any(|&efa| Link::Auto.candidates(efa).contains(&choice));
    named_rows().map(move |row| {
        let demand = match row.selection {
            _ if row.link == choice => Demand::Required,
            Selection::Automatic | Selection::ByEfa(_) if !has_chosen_automatic => {
                Demand::IfPresent
            }
            _ => Demand::Unused,
        };
        (row.link, row.link.provider(), demand)
    })
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Link {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let unknown = || Error::invalid("the link", format!("{name:?} is not {}", link_choices()));
        named_links().find(|link| link.name() == name).ok_or_else(unknown)
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn every_link_but_the_simulated_one_is_parsed_from_its_name() {
        for link in [Link::Auto, Link::Verbs, Link::Libfabric, Link::Tcp, Link::Nvshmem] {
            expect_eq!(link.to_string().parse(), Ok(link));
        }
        expect_that!(
            Link::Simulated(7).to_string().parse::<Link>().map_err(|error| error.to_string()),
            err(ends_with("\"simulated\" is not auto, verbs, libfabric, tcp or nvshmem"))
        );
    }

    #[gtest]
    fn only_the_automatic_choice_falls_back() {
        expect_eq!(Link::Auto.candidates(false), [Link::Verbs, Link::Tcp]);
        expect_eq!(Link::Auto.candidates(true), [Link::Libfabric, Link::Tcp]);
        for link in [Link::Verbs, Link::Tcp, Link::Nvshmem, Link::Simulated(7)] {
            expect_eq!(link.candidates(true), [link]);
        }
    }

    #[gtest]
    fn the_doctor_probes_verbs_unless_the_job_has_chosen_tcp() {
        use Demand::{IfPresent, Required, Unused};
        for (choice, verbs_libfabric_tcp_nvshmem) in [
            (Link::Auto, [IfPresent, IfPresent, IfPresent, Unused]),
            (Link::Verbs, [Required, Unused, Unused, Unused]),
            (Link::Libfabric, [Unused, Required, Unused, Unused]),
            (Link::Tcp, [Unused, Unused, Required, Unused]),
            (Link::Nvshmem, [IfPresent, IfPresent, IfPresent, Required]),
        ] {
            let demands: Vec<_> = providers(choice).map(|(_, _, demand)| demand).collect();
            expect_eq!(demands, verbs_libfabric_tcp_nvshmem);
        }
    }
}
