//! The commits that a launch is pinned to, so that a restart loads what the first start did.
//!
//! The download reports what each Hub revision resolved to, and the shards are given that report.
//! `cli/commits.py` is the other end of both.

use std::collections::BTreeMap;

use log::info;
use serde::{Deserialize, Serialize};

/// The environment variable that holds [`Commits`] as JSON, for the download and the shards.
pub const VARIABLE: &str = "SHARDLINE_COMMITS";

/// In place of the JSON: it will come on the standard input, once the download has ended.
pub const ON_STDIN: &str = "-";

/// The commit of each `ID@REVISION`, for the model and its adapters. A local folder has none.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Commits(pub BTreeMap<String, String>);

impl Commits {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a map of strings is JSON")
    }

    /// Takes node 0's commit wherever it differs from this node's, and says whether any did.
    pub fn adopt(&mut self, leader: &Self) -> bool {
        let mut has_changed = false;
        for (revision, own) in &mut self.0 {
            if let Some(commit) = leader.0.get(revision).filter(|commit| *commit != own) {
                info!("{revision} is {own} here but {commit} on node 0, so this node takes that");
                own.clone_from(commit);
                has_changed = true;
            }
        }
        has_changed
    }
}
