//! Snapshots. `docs/snapshots.md` describes the format.
//!
//! - `save` writes a paused VM into files that are open already, so that it can run in the sandbox.
//! - `draft` makes those files, and turns them into a folder that appears whole or not at all.
//! - `folder` opens and checks a snapshot, and `restore` holds the settings of a clone.
//! - `parts` does both for Firecracker's API, whose snapshots are a state and one memory file.
//!
//! The steps that start a clone are in `lifecycle`.
//!
//! # The keys of `state`
//!
//! - `id` is a random number, under which the working set is kept.
//! - `saved_at` is the host's wall clock at the snapshot.
//! - `config` is the VM's configuration with absolute paths, and `guest` describes its kernel.
//! - `kvm` has the CPUID, the clocks, the interrupt controllers and each vCPU. KVM's structures are
//!   arrays of their bytes.
//! - `platform` has the serial port and the other registers at fixed places.
//! - `devices` has, for each ID, the `transport` with its queues and the device's own state, its
//!   `pci_slot`, and the `host` side.
//! - `memory` has, for each layer from the oldest, its `file` and the `runs` of pages that count,
//!   each as its first page and its end. A layer's file holds the RAM's ranges one after another.
//! - `files` has the size of every other file. Their contents have no checksum, since reading them
//!   would cost more than the restore.
//!
//! A disk's layer has its data at the disk's own offsets. After the capacity, rounded up to 4 KiB,
//! come the start and the end of each extent that counts, as little-endian numbers of 64 bits. A
//! share's file is its server's session, which `devices/fsd/src/state/` defines.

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
