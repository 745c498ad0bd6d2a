//! The extension module `ferry_ep._native`, whose Python types are in `_native.pyi`.
//!
//! It reads torch's tensors through DLPack or their Python methods, and so does not link to torch.
//! Only Ferry's own packages call it, and it trusts them in one respect: until the work that uses a
//! tensor has ended, they keep the tensor valid, and order other work on it with the call's stream.
//! They also check the entries of any table of rows that they give to a combine.

mod arena;
mod balance;
mod dense;
mod description;
mod dlpack;
mod errors;
mod formats;
mod group;
mod join;
mod low_latency;
mod normal;
mod request;
mod signals;
mod tensors;

use std::io::{self, IsTerminal};

use ferry_bootstrap::Setting;
use pyo3::prelude::*;
use tracing_subscriber::EnvFilter;

/// Warnings, and the line with which rank 0 announces each new group.
const DEFAULT_LOG: &str = "warn,ferry::version=info";

/// Logs to standard error, with `FERRY_LOG` as the filter.
fn start_logging() -> PyResult<()> {
    let text = Setting::from_env("FERRY_LOG").map_or(DEFAULT_LOG.to_owned(), |filter| filter.value);
    let filter = EnvFilter::try_new(&text).map_err(|error| {
        errors::raise(ferry::Error::invalid("FERRY_LOG", format!("{text:?}: {error}")))
    })?;
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr);
    // This fails only if the module is loaded twice.
    let _ = logger.with_ansi(io::stderr().is_terminal()).try_init();
    Ok(())
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    start_logging()?;
    signals::watch();
    module.add_class::<group::NativeGroup>()?;
    module.add_class::<normal::Plan>()?;
    module.add_class::<normal::Padding>()?;
    module.add_class::<normal::SumOrder>()?;
    module.add_class::<request::Counted>()?;
    module.add_class::<formats::Cast>()?;
    module.add_class::<formats::ScaleLayout>()?;
    module.add_class::<balance::ExpertMap>()?;
    module.add_class::<balance::Placement>()?;
    module.add_class::<low_latency::LowLatencyPlan>()?;
    module.add_class::<low_latency::InFlight>()?;
    module.add_class::<arena::Arena>()?;
    module.add_class::<arena::Block>()?;
    module.add_function(wrap_pyfunction!(join::join, module)?)?;
    module.add_function(wrap_pyfunction!(join::invited_rank, module)?)?;
    module.add_function(wrap_pyfunction!(join::this_host, module)?)?;
    module.add_function(wrap_pyfunction!(join::offer_address, module)?)?;
    module.add_function(wrap_pyfunction!(dense::gather_routing, module)?)?;
    module.add_function(wrap_pyfunction!(dense::dispatch_probs, module)?)?;
    module.add_function(wrap_pyfunction!(dense::combine_probs, module)?)?;
    module.add_function(wrap_pyfunction!(dense::summarize_plan, module)?)?;
    module.add_function(wrap_pyfunction!(low_latency::low_latency_dispatch, module)?)?;
    module.add_function(wrap_pyfunction!(balance::move_experts, module)?)?;
    module.add_function(wrap_pyfunction!(balance::balance, module)?)?;
    module.add_function(wrap_pyfunction!(balance::move_copies, module)?)?;
    module.add_function(wrap_pyfunction!(arena::private_stream, module)?)?;
    module.add("SEGMENT_FUNCTIONS", arena::segment_functions())?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))
}
