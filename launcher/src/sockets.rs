//! The Unix sockets on which the shards listen.

use std::fmt::Display;
use std::fs::{self, Permissions};
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use log::info;
use tempfile::TempDir;
use tokio::net::UnixStream;
use tokio::time::sleep;

use crate::logging;

const SOCKET_POLL: Duration = Duration::from_millis(25);
const LOADING_REMINDER: Duration = Duration::from_secs(10);

/// Shard `rank` listens at `{prefix}-{rank}`. Dropping this removes the sockets.
pub struct Sockets {
    prefix: PathBuf,
    ranks: Range<u32>,
    _directory: Option<TempDir>,
}

impl Sockets {
    /// Makes room for this node's sockets at `prefix`, or else in a directory that only this user can
    /// enter, since a shard trusts whoever connects to it.
    pub async fn reserve(prefix: Option<&Path>, ranks: Range<u32>) -> Result<Self> {
        let (prefix, directory) = match prefix {
            Some(prefix) => (prefix.to_owned(), None),
            None => {
                let directory = private_directory()?;
                (directory.path().join("shard"), Some(directory))
            }
        };
        for rank in ranks.clone() {
            vacate(&socket_path(&prefix, rank)).await?;
        }
        let sockets = Self {
            prefix,
            ranks,
            _directory: directory,
        };
        sockets.remove();
        Ok(sockets)
    }

    pub fn prefix(&self) -> &Path {
        &self.prefix
    }

    pub fn path(&self, rank: u32) -> PathBuf {
        socket_path(&self.prefix, rank)
    }

    pub fn ranks(&self) -> Range<u32> {
        self.ranks.clone()
    }

    /// Removes the files that dead shards have left.
    pub fn remove(&self) {
        for rank in self.ranks() {
            // A shard that stopped cleanly has removed its own.
            let _ = fs::remove_file(self.path(rank));
        }
        // Where the shards of one machine meet. They remove it themselves once they have.
        if self.ranks.len() > 1 {
            let _ = fs::remove_file(socket_path(&self.prefix, "group"));
        }
    }

    /// Has no time limit, because a large model on a slow disk takes as long as it takes.
    pub async fn wait_until_listening(&self, since: Instant) {
        while !self.all_listening().await {
            // Shards report their own progress, except while they import or compile.
            if logging::silence().min(since.elapsed()) >= LOADING_REMINDER {
                let seconds = since.elapsed().as_secs();
                info!("Still loading the model after {seconds} s");
            }
            sleep(SOCKET_POLL).await;
        }
    }

    /// Connects, because a socket's file exists a moment before anything listens on it.
    async fn all_listening(&self) -> bool {
        for rank in self.ranks() {
            if UnixStream::connect(self.path(rank)).await.is_err() {
                return false;
            }
        }
        true
    }
}

impl Drop for Sockets {
    fn drop(&mut self) {
        self.remove();
    }
}

fn socket_path(prefix: &Path, suffix: impl Display) -> PathBuf {
    let mut path = prefix.as_os_str().to_owned();
    path.push(format!("-{suffix}"));
    path.into()
}

fn private_directory() -> Result<TempDir> {
    tempfile::Builder::new()
        .prefix("shardline-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir()
        .context("Cannot make a directory for the shards' sockets; set TMPDIR or --shard-uds-path")
}

/// Checks that a socket can be made at `path`, and removes one that a dead shard left there.
async fn vacate(path: &Path) -> Result<()> {
    let refusal = |problem| {
        format!(
            "The socket path {} {problem}. Choose another --shard-uds-path",
            path.display()
        )
    };
    ensure!(
        SocketAddr::from_pathname(path).is_ok(),
        refusal("is too long")
    );
    ensure!(
        path.with_file_name(".").is_dir(),
        refusal("is in no existing directory")
    );
    let Ok(file) = fs::symlink_metadata(path) else {
        return Ok(());
    };
    ensure!(
        file.file_type().is_socket(),
        refusal("is taken by another kind of file")
    );
    ensure!(
        UnixStream::connect(path).await.is_err(),
        refusal("is in use by another server")
    );
    fs::remove_file(path).with_context(|| refusal("has a stale socket that cannot be removed"))
}
