//! Several machines: node 0 leads, and the launchers of the others follow it over TCP.
//!
//! The leader says when shards start and when they are killed, so all of them restart together.
//! A node or a link that is lost ends every launcher, with the cause.

mod follower;
mod leader;
mod link;

pub use follower::Follower;
pub use leader::Followers;
