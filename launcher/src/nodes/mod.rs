//! Several machines: node 0 leads, and the launchers of the others follow it over TCP.
//!
//! The leader says when shards start and when they are killed, so all of them restart together.
//! A node or a link that is lost ends every launcher, with the cause.

mod follower;
mod leader;
mod link;

use std::net::IpAddr;
use std::time::Duration;

pub use follower::Follower;
pub use leader::Followers;

/// How long launchers wait for each other to start. Downloads come after that, and have no limit.
const JOIN_PATIENCE: Duration = Duration::from_secs(10 * 60);
const WAITING_REMINDER: Duration = Duration::from_secs(10);

/// The addresses that the launchers found to work, for their shards to use too.
#[derive(Clone, Copy)]
pub struct Route {
    pub master: IpAddr,
    pub own: IpAddr,
}
