//! The Unix sockets on which the shards listen.

use std::cell::Cell;
use std::fmt::Display;
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use log::warn;
use tempfile::TempDir;
use tokio::net::UnixStream;

use crate::address_in_use;

const OWNER_ONLY: u32 = 0o700;

/// Shard `rank` listens at `{prefix}-{rank}`. Dropping this removes the sockets.
pub struct Sockets {
    prefix: PathBuf,
    ranks: Range<u32>,
    /// The user whose directory the sockets are in.
    owner: Cell<u32>,
    _directory: Option<TempDir>,
}

impl Sockets {
    /// Reserves paths for this node's sockets at `prefix`, or else in a directory that only this
    /// user can enter, since a shard trusts whoever connects to it.
    pub async fn reserve(prefix: Option<&Path>, ranks: Range<u32>) -> Result<Self> {
        let (prefix, directory) = match prefix {
            Some(prefix) => (prefix.to_owned(), None),
            None => {
                let directory = private_directory()?;
                (directory.path().join("shard"), Some(directory))
            }
        };
        for rank in ranks.clone() {
            claim_path(&socket_path(&prefix, rank)).await?;
        }
        let owner =
            owner_of(&directory_of(&prefix)).context("Cannot read the sockets' directory")?;
        let sockets = Self {
            owner: Cell::new(owner),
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

    /// Prepares the directory for shards that are about to start. The router knows only this path,
    /// so a directory that a cleaner of temporary files has removed is recreated.
    pub fn prepare(&self) -> Result<()> {
        let directory = directory_of(&self.prefix);
        let name = directory.display();
        let remedy = "Set --shard-uds-path to a place that is never cleaned";
        match owner_of(&directory) {
            // In /tmp, anyone can take a name that has become free.
            Ok(owner) => ensure!(
                owner == self.owner.get(),
                "The sockets' directory {name} was replaced by another user's. {remedy}"
            ),
            Err(_) => {
                let owner = create_private(&directory).with_context(|| {
                    format!(
                        "The sockets' directory {name} is gone and cannot be made again. {remedy}"
                    )
                })?;
                self.owner.set(owner);
                warn!("The sockets' directory {name} was removed, and has been made again");
            }
        }
        self.remove();
        Ok(())
    }

    /// Removes the files that dead shards have left.
    fn remove(&self) {
        for rank in self.ranks() {
            // A shard that stopped cleanly has removed its own.
            let _ = fs::remove_file(self.path(rank));
            let _ = fs::remove_file(socket_path(&self.prefix, format!("{rank}.steps")));
        }
        // This is the shards' rendezvous file, which they remove after a successful rendezvous.
        if self.ranks.len() > 1 {
            let _ = fs::remove_file(socket_path(&self.prefix, "group"));
        }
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

fn directory_of(prefix: &Path) -> PathBuf {
    // The prefix may end in a slash, or have no directory at all.
    let socket = Path::new(".").join(socket_path(prefix, 0));
    socket.parent().expect("it ends in a name").to_owned()
}

/// For a symbolic link this is the link's owner, who chose where it leads.
fn owner_of(path: &Path) -> io::Result<u32> {
    Ok(fs::symlink_metadata(path)?.uid())
}

/// Makes a directory that only this user can enter, and returns the user.
fn create_private(directory: &Path) -> io::Result<u32> {
    let mut builder = DirBuilder::new();
    builder.mode(OWNER_ONLY);
    if let Some(parent) = directory.parent() {
        builder.recursive(true).create(parent)?;
    }
    // Unlike the recursive call, this fails if someone else has just made it.
    builder.recursive(false).create(directory)?;
    owner_of(directory)
}

fn private_directory() -> Result<TempDir> {
    tempfile::Builder::new()
        .prefix("shardline-")
        .permissions(Permissions::from_mode(OWNER_ONLY))
        .tempdir()
        .context("Cannot make a directory for the shards' sockets; set TMPDIR or --shard-uds-path")
}

/// Checks that a socket can be made at `path`, and removes one that a dead shard left there.
async fn claim_path(path: &Path) -> Result<()> {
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
    match address_in_use::retry(path.display(), async || remove_if_stale(path).await).await {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            bail!(refusal("is in use by another server"))
        }
        // A shard that stops cleanly removes its own socket.
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| refusal("has a stale socket that cannot be removed")),
    }
}

/// Removes the socket at `path`, or fails with `AddrInUse` if a process listens on it.
async fn remove_if_stale(path: &Path) -> io::Result<()> {
    match UnixStream::connect(path).await {
        // `WouldBlock` comes from a listener whose backlog is full.
        Err(error) if error.kind() != ErrorKind::WouldBlock => fs::remove_file(path),
        _ => Err(ErrorKind::AddrInUse.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_directory_that_has_changed_hands_is_refused() {
        let sockets = Sockets::reserve(None, 0..1).await.unwrap();
        sockets.prepare().unwrap();
        // Only root could give the directory away, so the record of its owner changes instead.
        sockets.owner.set(sockets.owner.get() + 1);
        let error = sockets.prepare().unwrap_err().to_string();
        assert!(error.contains("was replaced by another user's"), "{error}");
    }
}
