//! The commits that a launch is pinned to, so that a restart loads what the first start did.
//!
//! The download reports what each Hub revision resolved to, and the shards are given that report.
//! `cli/commits.py` is the other end of both.

use std::collections::BTreeMap;

use log::info;
use serde::{Deserialize, Serialize};

/// Holds [`Commits`] as JSON, for the download and the shards.
pub const VARIABLE: &str = "SHARDLINE_COMMITS";

/// How the download's report begins. It is no log line, so no log level hides it.
const REPORT: &str = "commits ";

/// The commit of each `ID@REVISION`, for the model and its adapters. A local folder has none.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Commits(BTreeMap<String, String>);

impl Commits {
    pub fn from_report(line: &str) -> Option<Self> {
        serde_json::from_str(line.strip_prefix(REPORT)?).ok()
    }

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
