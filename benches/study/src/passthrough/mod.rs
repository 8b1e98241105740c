//! Starts many VMs at once, and times what passthrough adds. The benchmark of that name and the
//! study `startup` share this.

#![expect(missing_docs, reason = "the crate is internal, and each row has its title")]

mod bench;
mod clock;
mod gate;
mod row;
mod timeline;

pub use bench::{Bench, Fill, MEMORY_MIB, ROOT_MIB, Setup, Start, Trial};
pub use clock::{describe_host, keep_files_inside};
pub use row::{ROWS, Row, Vmm};
pub use timeline::{BLOCK_READ, GUEST_STARTED, LAUNCHED, STAGES};
