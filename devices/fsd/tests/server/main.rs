//! The server as a real, confined process, driven by a fake VMM and guest.
#![allow(clippy::unwrap_used, clippy::cast_possible_truncation)]

mod acls;
mod command;
mod confinement;
mod dax;
mod files;
mod guest;
mod hostile;
mod life;
mod locks;
mod nodes;
mod owners;
mod privileges;
mod site;
