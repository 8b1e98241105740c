//! What a guest's memory has cost since it was restored.

use serde::{Deserialize, Serialize};

/// The pages of 4 KiB that a restored guest has, by how it came to have them. The last three counts
/// leave out the working set, and so are what the guest has faulted in. One fault may bring several.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Restore {
    /// `mapped` if the guest shares its snapshot's pages, or `copied`.
    pub memory: String,
    /// `mapped` if a recorded working set was, `recorded` if this restore records one, or `none`.
    pub working_set: String,
    /// The pages that were mapped before the guest ran.
    pub working_set_pages: u64,
    /// The snapshot's pages that the guest has only read, and so shares.
    pub read_pages: u64,
    /// The snapshot's pages that the guest has written, and so has a copy of.
    pub copied_pages: u64,
    /// The pages for which the snapshot has nothing, and that started as zeroes.
    pub fresh_pages: u64,
}
