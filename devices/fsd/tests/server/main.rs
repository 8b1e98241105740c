//! The server as a real, confined process, driven by a fake VMM and guest.
#![allow(clippy::unwrap_used, clippy::cast_possible_truncation)]

mod acls;
mod command;
mod confinement;
mod dax;
mod files;
mod guest;
mod host;
mod hostile;
mod life;
mod locks;
mod logging;
mod nodes;
mod owners;
mod pause;
mod privileges;
mod site;
mod snapshots;
