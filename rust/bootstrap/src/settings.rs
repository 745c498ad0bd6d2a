//! A cluster's settings: Ferry's own variables, then NCCL's with its files, then NVSHMEM's.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{env, fs};

use ferry_core::{Error, Result};

/// Every variable that is set, by name.
#[derive(Clone, Debug, Default)]
pub struct Settings(BTreeMap<String, Setting>);

/// A variable that is set and not empty. It is displayed with where it came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    /// The variable's full name.
    pub name: String,
    /// Its value, without surrounding blanks.
    pub value: String,
    file: Option<PathBuf>,
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.name, self.value)?;
        self.file.iter().try_for_each(|file| write!(f, " (in {})", file.display()))
    }
}

impl Setting {
    /// One variable of the environment, unless it is unset or blank.
    pub fn from_env(name: &str) -> Option<Self> {
        Settings::new([(name, env::var_os(name)?.to_string_lossy())]).0.remove(name)
    }

    /// The error for a value that is not `expected`.
    pub fn invalid(&self, expected: &str) -> Error {
        let place = self.file.as_ref().map(|file| format!(" (in {})", file.display()));
        Error::invalid(
            &self.name,
            format!("{:?}{} is not {expected}", self.value, place.unwrap_or_default()),
        )
    }

    /// Parses the value. `expected` describes a valid one, for the error.
    pub fn parse<T: FromStr>(&self, expected: &str) -> Result<T> {
        self.value.parse().map_err(|_| self.invalid(expected))
    }

    /// A number from `min` to `max`. Like NCCL, it takes hexadecimal too.
    pub fn number(&self, min: i64, max: i64) -> Result<i64> {
        let number = match self.value.strip_prefix("0x") {
            Some(digits) => i64::from_str_radix(digits, 16),
            None => self.value.parse(),
        };
        let expected = || self.invalid(&format!("a number from {min} to {max}"));
        number.ok().filter(|number| (min..=max).contains(number)).ok_or_else(expected)
    }

    /// Reads the value as a switch: anything but `0`, `false`, `no` or `n` is on.
    pub fn is_on(&self) -> bool {
        !["0", "false", "no", "n"].contains(&&*self.value.to_lowercase())
    }

    /// `AF_INET` or `AF_INET6`.
    pub fn family(&self) -> Result<Family> {
        match &*self.value {
            "AF_INET" => Ok(Family::V4),
            "AF_INET6" => Ok(Family::V6),
            _ => Err(self.invalid("AF_INET or AF_INET6")),
        }
    }
}

/// An address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[allow(missing_docs)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    /// The family of `address`. An IPv4 address that is mapped into IPv6 counts as IPv4.
    pub fn of(address: impl Into<std::net::IpAddr>) -> Self {
        if address.into().to_canonical().is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::V4 { "IPv4" } else { "IPv6" })
    }
}

impl Settings {
    /// Reads the environment, then `NCCL_CONF_FILE` or else `~/.nccl.conf`, then `/etc/nccl.conf`.
    /// The first value of a variable wins.
    pub fn from_env() -> Self {
        let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let settings = Self::new(env::vars_os().map(|(name, value)| (lossy(name), lossy(value))));
        settings.with_files(Path::new("/etc/nccl.conf"))
    }

    /// Settings with only these variables, and none from the environment or a file.
    pub fn new(variables: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>) -> Self {
        let mut settings = Self::default();
        for (name, value) in variables {
            settings.add(name.as_ref(), value.as_ref(), None);
        }
        settings
    }

    /// The variable with exactly this name, if it is set.
    pub fn get(&self, name: &str) -> Option<&Setting> {
        self.0.get(name)
    }

    /// `FERRY_<name>`, `NCCL_<name>` or `NVSHMEM_<nvshmem>`, whichever is set first.
    pub fn shared(&self, name: &str, nvshmem: Option<&str>) -> Option<&Setting> {
        let theirs = nvshmem.and_then(|name| self.get(&format!("NVSHMEM_{name}")));
        let nccl = self.get(&format!("NCCL_{name}"));
        let own = self.get(&format!("FERRY_{name}"));
        if let (None, Some(nccl), Some(theirs)) = (own, nccl, theirs)
            && nccl.value.replace('=', "") != theirs.value
        {
            tracing::warn!("{nccl} and {theirs} conflict, and Ferry follows the first");
        }
        own.or(nccl).or(theirs)
    }

    fn with_files(mut self, system: &Path) -> Self {
        let in_home = self.get("HOME").map(|home| Path::new(&home.value).join(".nccl.conf"));
        let own = self.get("NCCL_CONF_FILE").map(|file| PathBuf::from(&file.value)).or(in_home);
        for file in own.as_deref().into_iter().chain([system]) {
            let text = fs::read_to_string(file).unwrap_or_default();
            let variables = text.lines().filter_map(|line| line.split_once('='));
            for (name, value) in variables.filter(|(name, _)| name.starts_with("NCCL_")) {
                self.add(name, value, Some(file));
            }
        }
        self
    }

    /// The first value of a name wins.
    fn add(&mut self, name: &str, value: &str, file: Option<&Path>) {
        let (name, value) = (name.to_owned(), value.trim().to_owned());
        if !value.is_empty() {
            self.0.entry(name.clone()).or_insert(Setting {
                name,
                value,
                file: file.map(Path::to_owned),
            });
        }
    }
}

/// A list of adapters or interfaces: `[^][=]name[:port],...`.
#[derive(Clone, Debug)]
pub struct NameList {
    excludes: bool,
    is_exact: bool,
    entries: Vec<(String, Option<u8>)>,
}

impl NameList {
    /// Parses a list by the rules of the library whose variable it is. Names are prefixes, unless
    /// the list has `=` or is `NVSHMEM_HCA_LIST`.
    pub fn parse(setting: &Setting) -> Result<Self> {
        let text = setting.value.strip_prefix('^').unwrap_or(&setting.value);
        let entry = |entry: &str| {
            let mut fields = entry.trim().split(':');
            let name = fields.next().unwrap_or_default().to_owned();
            let port = fields.next().filter(|port| !port.is_empty()).map(str::parse).transpose();
            Ok((name, port.map_err(|_| setting.invalid("a list of name[:port]"))?))
        };
        let entries =
            text.strip_prefix('=').unwrap_or(text).split(',').filter(|entry| !entry.is_empty());
        Ok(Self {
            excludes: text.len() < setting.value.len(),
            is_exact: text.starts_with('=') || setting.name == "NVSHMEM_HCA_LIST",
            entries: entries.map(entry).collect::<Result<_>>()?,
        })
    }

    /// Whether the list selects this port of an adapter. For a network interface, `port` is `None`.
    pub fn admits(&self, name: &str, port: Option<u8>) -> bool {
        let matches = |(listed, listed_port): &(String, Option<u8>)| {
            (if self.is_exact { name == listed } else { name.starts_with(listed) })
                && listed_port.zip(port).is_none_or(|(listed, port)| listed == port)
        };
        self.entries.iter().any(matches) != self.excludes
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    fn admitted(name: &str, list: &str) -> Vec<&'static str> {
        let list = NameList::parse(Settings::new([(name, list)]).get(name).unwrap()).unwrap();
        let ports =
            [("mlx5_1", 1, "1:1"), ("mlx5_1", 2, "1:2"), ("mlx5_10", 1, "10"), ("mlx5_4", 1, "4")];
        ports.iter().filter(|port| list.admits(port.0, Some(port.1))).map(|port| port.2).collect()
    }

    #[gtest]
    fn each_list_is_read_by_its_owners_rules() {
        expect_eq!(admitted("NCCL_IB_HCA", "mlx5_1"), ["1:1", "1:2", "10"]);
        expect_eq!(admitted("NCCL_IB_HCA", "=mlx5_1:2,mlx5_4::0:1"), ["1:2", "4"]);
        expect_eq!(admitted("NCCL_IB_HCA", "^=mlx5_1,mlx5_4"), ["10"]);
        expect_eq!(admitted("NVSHMEM_HCA_LIST", "mlx5_1"), ["1:1", "1:2"]);
        expect_eq!(admitted("NVSHMEM_HCA_LIST", "^mlx5_1:1"), ["1:2", "10", "4"]);
    }

    #[gtest]
    fn the_environment_wins_and_then_the_first_file() -> anyhow::Result<()> {
        let folder = tempfile::tempdir()?;
        let (own, system) = (folder.path().join(".nccl.conf"), folder.path().join("system"));
        fs::write(&own, "# NCCL_IB_SL=9\nNCCL_IB_TC=41\nNCCL_IB_TIMEOUT=22\n")?;
        fs::write(&system, "NCCL_IB_TC=106\nNCCL_IB_SL=0x3\nFERRY_IB_PKEY=1\n")?;
        let home = folder.path().to_string_lossy();
        let variables = [
            ("HOME", &*home),
            ("NCCL_IB_TIMEOUT", "18"),
            ("NVSHMEM_IB_SL", "5"),
            ("NCCL_IB_HCA", " "),
            ("NVSHMEM_HCA_LIST", "a"),
        ];
        let settings = Settings::new(variables).with_files(&system);
        let number =
            |name| settings.shared(name, Some(name)).map(|setting| setting.number(0, 255).unwrap());
        expect_eq!(
            ["IB_TIMEOUT", "IB_TC", "IB_SL", "IB_PKEY"].map(number),
            [Some(18), Some(41), Some(3), None]
        );
        expect_eq!(
            settings.shared("IB_HCA", Some("HCA_LIST")).unwrap().to_string(),
            "NVSHMEM_HCA_LIST=a"
        );
        expect_eq!(
            settings.get("NCCL_IB_TC").unwrap().number(0, 7).unwrap_err().to_string(),
            format!("NCCL_IB_TC: \"41\" (in {}) is not a number from 0 to 7", own.display())
        );
        Ok(())
    }
}
