//! What the launcher and the router share: the router's flags, and the status pipe's messages.

mod router_args;
pub mod status;

pub use router_args::RouterArgs;
