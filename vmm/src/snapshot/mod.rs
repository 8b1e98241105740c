//! Snapshots. `docs/snapshots.md` describes the format.
//!
//! - `save` writes a paused VM into files that are open already, so that it can run in the sandbox.
//! - `draft` makes those files, and turns them into a folder that appears whole or not at all.
//! - `folder` opens and checks a snapshot, and `restore` holds the settings of a clone.
//! - `parts` does both for Firecracker's API, whose snapshots are a state and one memory file.
//!
//! The steps that start a clone are in `lifecycle`.

mod draft;
mod folder;
mod memory;
mod memory_file;
mod origin;
mod page_server;
mod parts;
mod restore;
mod save;
mod state;
mod working_set;

pub use draft::SnapshotDraft;
pub(crate) use folder::Snapshot;
pub(crate) use memory::History;
pub use origin::SnapshotOrigin;
pub(crate) use page_server::PageServer;
pub use parts::{SaveParts, SavedMemory};
pub use restore::Restore;
pub use save::SnapshotOptions;
pub(crate) use save::{SnapshotSource, Snapshotter};
pub(crate) use state::SavedGuest;
pub use state::check_snapshot_state;
pub use working_set::RelayedWorkingSet;
pub(crate) use working_set::{Recorder, WorkingSet};

/// What errors call the making of a snapshot.
const SNAPSHOT: &str = "snapshot";
