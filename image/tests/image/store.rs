//! Finding, listing and removing images, and the store's format.

use std::fs;
use std::os::unix::fs::MetadataExt;

use turnstile_image::testing::{ImageBuilder, LayerBuilder};
use turnstile_image::{Removed, Store};

use crate::mock::{Mock, reference};
use crate::mount::Mount;
use crate::workspace::*;

#[test]
fn a_stored_image_is_found_without_its_registry() {
    let workspace = Workspace::new();
    let mock = Mock::new(&workspace);
    let server = mock.serve_faultless(None);
    let name = reference(&server);
    assert_gives(&mut workspace.driver("get", &name), &mock.id);
    let digits = &mock.id["sha256:".len()..];
    let files = ["config.json", "group", "passwd", "root.erofs"]
        .map(|file| format!("images/{digits}/{file}"));
    assert_eq!(
        files_below(&workspace.path("store")),
        [&files[..], &["names.json".into(), "version".into()]].concat()
    );
    assert_eq!(workspace.path("store").metadata().unwrap().mode() & 0o777, 0o700);

    let requests = server.requests().len();
    let by_digest =
        format!("{name}@{}", workspace.store.list().unwrap()[0].digest.as_ref().unwrap());
    for source in [&name, &format!("{name}:latest"), &by_digest, &mock.id, digits, &digits[..12]] {
        assert_eq!(assert_gives(&mut workspace.driver("get", source), &mock.id), "");
    }
    assert_eq!(server.requests().len(), requests);
    assert!(assert_error(get(&workspace.store, "0".repeat(64)), "no such image").is_not_found());

    assert_gives(&mut workspace.pull(&name), &mock.id);
    assert!(server.requests().len() > requests);
    assert_eq!(mock.ranges(&server).len(), 1);
}

#[test]
fn an_archive_or_layout_is_read_again_only_when_it_has_changed() {
    let workspace = Workspace::new();
    for seed in [1, 2] {
        let id = sample(seed).write_layout(workspace.path("layout"));
        // The size and the modification time stay the same.
        workspace
            .shell("tar -cf a.tar -C layout .; truncate -s 1M a.tar; touch -d @1 a.tar", "tar");
        for source in ["a.tar", "layout"] {
            assert!(assert_gives(&mut workspace.driver("get", source), &id).contains("Pulling"));
            assert_eq!(assert_gives(&mut workspace.driver("get", source), &id), "");
        }
    }
}

#[test]
fn when_a_name_moves_the_old_image_stays_without_it() {
    let workspace = Workspace::new();
    let old = workspace.import(&sample(1)).unwrap();
    let new = workspace.import(&sample(2)).unwrap();
    let rows = workspace.store.list().unwrap();
    let name = workspace.path("layout").canonicalize().unwrap().display().to_string();
    let names: Vec<_> = rows.iter().map(|row| (row.name.as_ref(), &row.id)).collect();
    assert_eq!(names, [(Some(&name), &new.id), (None, &old.id)]);
    assert_eq!(
        rows[0].digest.as_deref(),
        index_entries(&workspace.path("layout"))[0]["digest"].as_str()
    );
    assert_eq!(rows[0].created.as_deref(), Some("2024-01-02T03:04:05Z"));
    assert!((300_000..400_000).contains(&rows[0].size_bytes), "{rows:?}");
    let removed = workspace.store.remove(&old.id[7..19]).unwrap();
    assert_eq!(removed, Removed { untagged: vec![], deleted: Some(old.id) });
}

#[test]
fn an_image_goes_with_its_last_name_and_stays_readable_where_it_is_open() {
    let workspace = Workspace::new();
    let image = workspace.import(&sample(1)).unwrap();
    workspace.get("layout:latest").unwrap();
    fs::write(image.dir.join("cache/snapshot"), "").unwrap();
    let mount = Mount::image(&image);
    let names: Vec<_> =
        workspace.store.list().unwrap().into_iter().filter_map(|row| row.name).collect();
    fs::remove_dir_all(workspace.path("layout")).unwrap();

    let remove = |name: &str| workspace.store.remove(name);
    assert!(assert_error(remove(&image.id), "has several names").is_configuration());
    assert_eq!(remove(&names[0]).unwrap(), Removed { untagged: names[..1].into(), deleted: None });
    let removed = Removed { untagged: names[1..].into(), deleted: Some(image.id.clone()) };
    assert_eq!(remove(&names[1]).unwrap(), removed);
    for unknown in [&names[1], &image.id, "alpine", "Alpine", ""] {
        assert!(remove(unknown).unwrap_err().is_not_found(), "{unknown}");
    }
    assert_eq!(files_below(&workspace.path("store")), ["names.json", "version"]);
    assert_eq!(fs::read(mount.path("etc/big")).unwrap(), noise(1, 300_000));
}

#[test]
fn an_image_that_has_lost_its_file_is_imported_again() {
    let workspace = Workspace::new();
    fs::remove_file(workspace.import(&sample(1)).unwrap().root).unwrap();
    assert!(workspace.get("layout").unwrap().root.exists());
}

#[test]
fn a_later_format_is_refused_by_name() {
    let workspace = Workspace::new();
    workspace.write("store/version", "2\n");
    assert_error(Store::open(workspace.path("store")), "store has format version 2, but");
}

/// `store-v1.tar.gz` was written by the first release, and must never be written again.
#[test]
fn a_store_of_version_1_is_read_and_its_image_is_still_made_the_same() {
    let workspace = Workspace::new();
    workspace.write("v1.tar.gz", include_bytes!("../store-v1.tar.gz"));
    workspace.shell("mkdir v1; tar -xzf v1.tar.gz -C v1", "tar");
    let store = Store::open(workspace.path("v1")).unwrap();
    let rows = store.list().unwrap();
    assert_eq!(rows[0].name.as_deref(), Some("127.0.0.1:5000/sample:1"));
    let kept = get(&store, &rows[0].id).unwrap();
    assert_eq!(get(&store, "127.0.0.1:5000/sample:1").unwrap().root, kept.root);
    assert_eq!(kept.config.cmd, ["run"]);
    assert_eq!(kept.account_files().unwrap().0, "root:x:0:0::/:\n");
    assert_eq!(Mount::image(&kept).read("link"), "root:x:0:0::/:\n");

    // A snapshot finds its root by the size, the time and the first block, so a writer that
    // changes any other byte of an image must change those too.
    let layer = LayerBuilder::new().file("etc/passwd", "root:x:0:0::/:\n").xattr("user.a", "b");
    let image = ImageBuilder::new().layer(layer.symlink("link", "etc/passwd")).cmd(&["run"]);
    let made = workspace.import(&image).unwrap();
    assert!(fs::read(&made.root).unwrap() == fs::read(&kept.root).unwrap());
    assert_eq!(made.root.metadata().unwrap().mtime(), kept.root.metadata().unwrap().mtime());
}
