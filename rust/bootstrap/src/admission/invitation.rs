//! The text by which a new process finds a running group.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use ferry_core::{Error, Result, check_ranks};

/// The first field, whose number is the format's version.
const TAG: &str = "ferry-invitation-1";

/// As text it is [`TAG`] and these fields, separated by commas, with the secret in hexadecimal.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Invitation {
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
    /// The rank that has invited, and where its door is.
    pub(crate) inviter: usize,
    pub(crate) address: SocketAddr,
    pub(crate) name: String,
    pub(crate) secret: String,
}

impl fmt::Display for Invitation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, ranks, inviter, address, name, secret } = self;
        write!(formatter, "{TAG},{rank},{ranks},{inviter},{address},{name},")?;
        secret.bytes().try_for_each(|byte| write!(formatter, "{byte:02x}"))
    }
}

impl FromStr for Invitation {
    type Err = Error;

    /// No error quotes the text, which has the secret.
    fn from_str(text: &str) -> Result<Self> {
        let fields: Vec<&str> = text.trim().split(',').collect();
        let parse = || {
            let [TAG, rank, ranks, inviter, address, name, secret] = fields[..] else {
                return None;
            };
            let byte = |at| u8::from_str_radix(secret.get(at..at + 2)?, 16).ok();
            let secret: Option<Vec<u8>> = (0..secret.len()).step_by(2).map(byte).collect();
            let ranks = ranks.parse().ok().filter(|&ranks| check_ranks(ranks).is_ok())?;
            let as_rank = |field: &str| field.parse().ok().filter(|&rank| rank < ranks);
            Some(Self {
                rank: as_rank(rank)?,
                ranks,
                inviter: as_rank(inviter)?,
                address: address.parse().ok()?,
                name: name.to_owned(),
                secret: String::from_utf8(secret?).ok()?,
            })
        };
        parse().ok_or_else(|| {
            let problem = match fields[0] {
                TAG => "it is cut short or damaged".to_owned(),
                _ => format!(
                    "it does not begin with {TAG:?}, as one from this version's `invite` does"
                ),
            };
            Error::invalid("the invitation", problem)
        })
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    const TEXT: &str = "ferry-invitation-1,3,8,0,[::1]:4000,00ff.0,612c20c3a9";

    #[gtest]
    fn the_text_keeps_its_format_and_any_secret() {
        let invitation: Invitation = format!(" {TEXT}\r\n").parse().unwrap();
        expect_eq!((invitation.rank, invitation.ranks, &*invitation.secret), (3, 8, "a, é"));
        expect_eq!(invitation.to_string(), TEXT);
    }

    #[gtest]
    fn other_text_is_refused_and_not_quoted() {
        for (text, cause) in [
            (TEXT.replace("-1,", "-2,"), "does not begin with"),
            (TEXT.replace(",3,", ",8,"), "damaged"),
            (TEXT[..TEXT.len() - 1].to_owned(), "cut short"),
            (String::new(), "does not begin with"),
        ] {
            let error = text.parse::<Invitation>().unwrap_err().to_string();
            expect_that!(error, all!(contains_substring(cause), not(contains_substring("612c"))));
        }
    }
}
