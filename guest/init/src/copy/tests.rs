use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use anyhow::Result;
use tempfile::{TempDir, tempdir};
use turnstile_frame as frame;

use super::*;

/// Holds `tree/{file,link,locked/inner}`, and the empty `out`.
fn site() -> TempDir {
    let site = tempdir().unwrap();
    let tree = site.path().join("tree");
    fs::create_dir_all(tree.join("locked")).unwrap();
    fs::create_dir(site.path().join("out")).unwrap();
    fs::write(tree.join("file"), vec![7; MAX_FRAME + 1]).unwrap();
    fs::write(tree.join("locked/inner"), "inner").unwrap();
    symlink("file", tree.join("link")).unwrap();
    fs::set_permissions(tree.join("file"), fs::Permissions::from_mode(0o4751)).unwrap();
    fs::set_permissions(tree.join("locked"), fs::Permissions::from_mode(0o750)).unwrap();
    site
}

fn copy(site: &TempDir, source: &str, destination: &str) -> Result<()> {
    let source = site.path().join(source);
    let mut stream = Vec::new();
    send(&source, false, &mut stream)?;
    receive(&stream[..], &site.path().join(destination), Trust::Only(&source))
}

#[test]
fn the_destination_follows_the_rules_of_docker_cp() {
    for (source, destination, copied) in [
        ("tree", "new", "new/locked/inner"),
        ("tree", "out", "out/tree/locked/inner"),
        ("tree/", "out/", "out/tree/locked/inner"),
        ("tree/.", "out", "out/locked/inner"),
        ("tree/locked/inner", "out", "out/inner"),
        ("tree/locked/inner", "out/name", "out/name"),
        ("tree/locked/inner", "tree/file", "tree/file"),
    ] {
        let site = site();
        copy(&site, source, destination).unwrap();
        assert_eq!(fs::read(site.path().join(copied)).unwrap(), b"inner", "{source} {destination}");
    }
    for (source, destination, problem) in [
        ("tree", "tree/file", "a directory cannot replace a file"),
        ("tree/file", "gone/", "no such directory"),
        ("tree/file", "gone/name", "No such file"),
        ("gone", "out", "gone: No such file"),
        ("tree/file", "/dev/null", "neither a file nor a directory"),
        ("tree/locked/inner", "tree/link", "give the file that it leads to"),
        ("tree/link", "new", "follow it with -L"),
    ] {
        let error = format!("{:#}", copy(&site(), source, destination).unwrap_err());
        assert!(error.contains(problem), "{error}");
    }
}

#[test]
fn modes_times_and_links_are_kept_but_for_a_guests_set_id_bits() {
    let site = site();
    copy(&site, "tree", "new").unwrap();
    let describe = |path: &str| {
        let metadata = site.path().join(path).symlink_metadata().unwrap();
        (metadata.mode() & !0o4000, metadata.modified().unwrap(), metadata.len())
    };
    for name in ["", "/file", "/link", "/locked"] {
        assert_eq!(describe(&format!("new{name}")), describe(&format!("tree{name}")), "{name}");
    }
    assert_eq!(site.path().join("new/file").metadata().unwrap().mode() & 0o7777, 0o751);
}

#[test]
fn a_hostile_sender_writes_nothing_outside_the_copy() {
    let outside = site();
    let link = || Kind::Symlink(outside.path().join("out").into());
    let absolute = outside.path().join("out/x");
    let streams = [
        vec![("t", Kind::Directory), ("../x", Kind::File)],
        vec![("t", Kind::Directory), (absolute.to_str().unwrap(), Kind::File)],
        vec![("t", Kind::Directory), ("l", link()), ("l/x", Kind::File)],
        vec![("t", Kind::Directory), ("l", Kind::Symlink("..".into())), ("l/x", Kind::File)],
        vec![("t", link()), ("x", Kind::File)],
        // The last stream has left a link under the copy's name.
        vec![("t", Kind::Directory), ("x", Kind::File)],
    ];
    let site = site();
    let out = site.path().join("out");
    for (index, entries) in streams.into_iter().enumerate() {
        let mut stream = Vec::new();
        for (path, kind) in entries {
            let is_file = kind == Kind::File;
            let entry = Entry { path: path.into(), kind, mode: 0o755, modified: (0, 0) };
            frame::send(&mut stream, &Some(entry)).unwrap();
            if is_file {
                frame::send_bytes(&mut stream, &[]).unwrap();
            }
        }
        frame::send(&mut stream, &None::<Entry>).unwrap();
        receive(&stream[..], &out, Trust::Only(Path::new("/wanted"))).unwrap_err();
        let names: Vec<_> = out.read_dir().unwrap().map(|it| it.unwrap().file_name()).collect();
        assert_eq!(names, ["wanted"]);
        if index < 4 {
            fs::remove_dir_all(out.join("wanted")).unwrap();
        }
    }
    assert_eq!(outside.path().join("out").read_dir().unwrap().count(), 0);
}

#[test]
fn a_copy_that_is_cut_short_leaves_the_old_file() {
    let site = site();
    let mut stream = Vec::new();
    send(&site.path().join("tree/file"), false, &mut stream).unwrap();
    let old = site.path().join("tree/locked/inner");
    receive(&stream[..stream.len() / 2], &old, Trust::Full).unwrap_err();
    assert_eq!(fs::read(&old).unwrap(), b"inner");
    assert_eq!(old.parent().unwrap().read_dir().unwrap().count(), 1);
}

#[test]
fn a_copy_into_a_guest_writes_to_where_a_link_leads() {
    let site = site();
    let mut stream = Vec::new();
    send(&site.path().join("tree/locked/inner"), false, &mut stream).unwrap();
    receive(&stream[..], &site.path().join("tree/link"), Trust::Full).unwrap();
    assert_eq!(fs::read(site.path().join("tree/file")).unwrap(), b"inner");
}

/// Replaces `tree/locked` with a link to `secrets` as soon as it has been told of that directory.
struct SwappingGuest<'a> {
    site: &'a Path,
    received: Vec<u8>,
}

impl SwappingGuest<'_> {
    fn has_received(&self, text: &str) -> bool {
        self.received.windows(text.len()).any(|bytes| bytes == text.as_bytes())
    }
}

impl Write for SwappingGuest<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.received.extend(bytes);
        let locked = self.site.join("tree/locked");
        if self.has_received("locked") && !locked.is_symlink() {
            fs::remove_dir_all(&locked)?;
            symlink("../secrets", locked)?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_directory_that_becomes_a_link_during_the_copy_is_not_followed() {
    let site = site();
    fs::create_dir(site.path().join("secrets")).unwrap();
    fs::write(site.path().join("secrets/key"), "private").unwrap();
    let mut guest = SwappingGuest { site: site.path(), received: Vec::new() };
    send(&site.path().join("tree"), false, &mut guest).unwrap_err();
    assert!(!guest.has_received("private"));
}
