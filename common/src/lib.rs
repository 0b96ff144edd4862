//! What the launcher and the router share.

mod log_writer;
mod router_args;
pub mod signals;
pub mod status;

pub use log_writer::LogWriter;
pub use router_args::{ApiDialect, RouterArgs};

/// The environment variable with the secret that nodes authenticate with. It has no flag, because
/// every user of the machine can read a command line.
pub const SECRET_VARIABLE: &str = "SHARD_SECRET";
