//! A container's root, from the mounts that its snapshotter gives.

use std::ffi::CString;
use std::path::Path;
use std::sync::Arc;
use std::{env, io};

use anyhow::{Context, Result, bail};
use containerd_shim::protos::api::Mount;
use rustix::mount::{MountFlags, mount};

use super::directory::{Entry, PodDirectory, Tree};
use crate::mount_flags::{Restrictions, TreeRestrictions};
use crate::spec::{Bind, Spec};

/// Puts the root at the guest's `path`. If `mounts` is empty, the root is the directory that `spec`
/// names.
pub fn attach(
    directory: &Arc<PodDirectory>,
    path: &Path,
    mounts: &[Mount],
    spec: &Spec,
) -> Result<(Entry, TreeRestrictions)> {
    let bind = |source, is_read_only| {
        let bind =
            Bind { source, is_recursive: true, is_read_only, is_read_only_below: is_read_only };
        Ok((directory.attach(path, Tree::copy(&bind)?)?, TreeRestrictions::of(&bind.source, true)?))
    };
    let attached = match mounts {
        [] => bind(spec.root(), spec.is_root_read_only()),
        [one] if one.type_ == "bind" => {
            bind((&one.source).into(), one.options.iter().any(|it| it == "ro"))
        }
        [one] => directory
            .make(path, |place| mount_snapshot(one, place))
            .map(|entry| (entry, TreeRestrictions::default())),
        _ => bail!("a root of several mounts is not supported"),
    };
    let (entry, mut restrictions) = attached.context("cannot mount the container's root")?;
    for option in mounts.iter().flat_map(|mount| &mount.options) {
        restrictions.top.add_option(option);
    }
    Ok((entry, restrictions))
}

fn mount_snapshot(snapshot: &Mount, place: &Path) -> io::Result<()> {
    let mut restrictions = Restrictions::default();
    let mut options = Vec::new();
    for option in &snapshot.options {
        if restrictions.add_option(option) {
            continue;
        }
        match (option.as_str(), option.strip_prefix("lowerdir=")) {
            ("rw" | "relatime" | "noatime", _) => {}
            // All options must fit in a page, which an image of many layers would not.
            (_, Some(layers)) => {
                let (common, layers) = shorten(layers);
                env::set_current_dir(common)?;
                options.push(format!("lowerdir={layers}"));
            }
            _ => options.push(option.clone()),
        }
    }
    let options = CString::new(options.join(","))?;
    if options.count_bytes() >= rustix::param::page_size() {
        return Err(io::Error::other("the image has too many layers"));
    }
    let flags = restrictions.flags() | MountFlags::NODEV;
    Ok(mount(&snapshot.source, place, &snapshot.type_, flags, &*options)?)
}

/// A directory above all the layers, and the list from there.
fn shorten(layers: &str) -> (&Path, String) {
    let layers: Vec<_> = layers.split(':').map(Path::new).collect();
    let holds_all = |dir: &&Path| layers.iter().all(|layer| layer.starts_with(dir) && layer != dir);
    let common = layers[0].ancestors().find(holds_all).unwrap_or(Path::new("/"));
    let short =
        layers.iter().map(|layer| layer.strip_prefix(common).unwrap_or(layer).to_string_lossy());
    (common, short.collect::<Vec<_>>().join(":"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_are_named_from_the_directory_that_holds_them_all() {
        assert_eq!(shorten("/s/12/fs:/s/1/fs"), (Path::new("/s"), "12/fs:1/fs".into()));
        assert_eq!(shorten("/s/1/fs"), (Path::new("/s/1"), "fs".into()));
    }
}
