//! What layers add up to, as the kernel reads it from the erofs file.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use turnstile_image::testing::{ImageBuilder, LayerBuilder};

use crate::mount::{Mount, xattrs};
use crate::workspace::{Workspace, assert_error, noise, sample};

fn layer() -> LayerBuilder {
    LayerBuilder::new()
}

fn image_of(layers: impl IntoIterator<Item = LayerBuilder>) -> ImageBuilder {
    layers.into_iter().fold(ImageBuilder::new(), ImageBuilder::layer)
}

fn mount(layers: impl IntoIterator<Item = LayerBuilder>) -> Mount {
    Mount::image(&Workspace::new().import(&image_of(layers)).unwrap())
}

#[test]
fn every_kind_of_file_and_attribute_is_kept() {
    // CAP_DAC_OVERRIDE and CAP_FOWNER together are a newline.
    let capability = [[1, 0, 0, 2], [b'\n', 0, 0, 0], [0; 4], [0; 4], [0; 4]].concat();
    let acl_entry = |tag: u8, id: u32| [[tag, 0, 7, 0], id.to_le_bytes()].concat();
    let mut acl = vec![2, 0, 0, 0];
    for (tag, id) in [(1, !0), (2, 70_000), (4, !0), (0x10, !0), (0x20, !0)] {
        acl.extend(acl_entry(tag, id));
    }
    let long = format!("d/{}", "n".repeat(255));
    let layer = layer()
        .dir("d")
        .mode(0o1777)
        .xattr("system.posix_acl_default", acl.clone())
        .file("acl", "")
        .mode(0o777)
        .xattr("system.posix_acl_access", acl.clone())
        .file("ping", "x")
        .xattr("security.capability", capability.clone())
        .file("su", noise(1, 4097))
        .mode(0o6755)
        .owner(70_000, 4_000_000_000)
        .mtime(1 << 32)
        .xattr("user.a", "1")
        .xattr("trusted.b", noise(2, 1000))
        .file(b"caf\xe9 \n", "latin")
        .file("!before the dots", noise(3, 4096))
        .hard_link("su2", "su")
        .symlink("short", "su")
        .symlink("longest", "x/".repeat(2047) + "x")
        .char_device("null", 1, 3)
        .block_device("disk", 259, 70_000)
        .fifo("fifo")
        .file(&long, "long");
    let workspace = Workspace::new();
    let mount = Mount::image(&workspace.import(&image_of([layer])).unwrap());

    let su = mount.stat("su");
    assert_eq!((su.mode(), su.uid(), su.gid()), (0o106_755, 70_000, 4_000_000_000));
    assert_eq!((su.nlink(), su.ino(), su.mtime()), (2, mount.stat("su2").ino(), 1 << 32));
    assert_eq!(xattrs(&mount.path("ping"))["security.capability"], capability);
    assert_eq!(xattrs(&mount.path("acl"))["system.posix_acl_access"], acl);
    assert_eq!(mount.read(b"caf\xe9 \n"), "latin");
    assert_eq!(mount.stat("disk").rdev(), rustix::fs::makedev(259, 70_000));
    assert!(mount.stat("fifo").file_type().is_fifo());
    assert_eq!((mount.stat(".").nlink(), mount.stat("d").nlink()), (3, 2));
    // What umoci makes in `d` inherits the default ACL from the host's kernel.
    workspace.shell("umoci raw unpack --image layout:latest unpacked", "umoci");
    rustix::fs::removexattr(workspace.path("unpacked").join(long), "system.posix_acl_access")
        .unwrap();
    mount.assert_same_as(&workspace.path("unpacked"));
}

#[test]
fn directories_and_attributes_may_span_blocks() {
    let mut entries = layer().dir("large").xattr("user.a", noise(1, 65_535)).xattr("user.b", "b");
    let name = |number: usize| format!("large/{number}{}", "-".repeat(number % 200));
    for number in 0..3000 {
        entries = entries.file(name(number), number.to_string());
    }
    // Every size of record around the end of a block.
    for len in 3950..4096 {
        entries = entries.symlink(format!("link{len}"), "t".repeat(len));
    }
    let mount = mount([entries]);
    for number in 0..3000 {
        assert_eq!(mount.read(name(number)), number.to_string());
    }
    for len in 3950..4096 {
        let target = fs::read_link(mount.path(format!("link{len}"))).unwrap();
        assert_eq!(target.as_os_str(), &*"t".repeat(len));
    }
    assert_eq!(fs::read_dir(mount.path("large")).unwrap().count(), 3000);
    assert_eq!(
        Vec::from_iter(xattrs(&mount.path("large")).into_values()),
        [noise(1, 65_535), b"b".into()]
    );
}

#[test]
fn whiteouts_hide_only_what_lower_layers_have() {
    let mut lower = layer();
    for name in ["gone", "tree/a/b", "first/old", "last/old", "last/sub/old", "again/old", "kept"] {
        lower = lower.file(name, "old");
    }
    let upper = layer()
        .file(".wh.gone", "")
        .file(".wh.tree", "")
        .file(".wh.never", "")
        .file("no/.wh.parent", "")
        .file("first/.wh..wh..opq", "")
        .file("first/new", "")
        .file("last/sub/new", "")
        .file("last/.wh..wh..opq", "")
        .file("again/new", "")
        .file(".wh.again", "")
        .file("same", "")
        .file(".wh.same", "")
        .file(".wh..", "")
        .file(".wh...", "");
    let mount = mount([lower, upper]);
    assert_eq!(mount.files(), ["again/new", "first/new", "kept", "last/sub/new", "same"]);
    assert!(!mount.path("tree").exists());
}

#[test]
fn a_folder_may_become_a_file_or_a_link_and_the_reverse() {
    let lower = layer()
        .file("a/x", "")
        .file("b/x", "")
        .file("c", "")
        .symlink("d", "e")
        .file("e/x", "")
        .file("f", "");
    let upper = layer()
        .file("a", "file")
        .symlink("b", "a")
        .dir("c")
        .dir("d")
        .file("d/y", "")
        .file("f/implied", "");
    let mount = mount([lower, upper]);
    assert_eq!(mount.files(), ["a", "b", "d/y", "e/x", "f/implied"]);
    assert_eq!(mount.read("b"), "file");
    assert!(mount.stat("c").is_dir());
}

#[test]
fn parents_are_implied_and_layers_may_be_empty_or_repeated() {
    let repeated = layer().dir("./").mode(0o700).file("./a/b/c", "1").file("/d//e", "2");
    let image =
        image_of([repeated.clone(), layer(), layer().file(".wh.a", ""), repeated]).tar_layer([]);
    let mount = Mount::image(&Workspace::new().import(&image).unwrap());
    assert_eq!(mount.files(), ["a/b/c", "d/e"]);
    assert_eq!((mount.stat("a/b").mode(), mount.stat(".").mode()), (0o40_755, 0o40_755));
}

#[test]
fn an_image_may_have_no_layers() {
    assert_eq!(fs::read_dir(&mount([]).root).unwrap().count(), 0);
}

#[test]
fn later_layers_link_to_and_write_through_what_is_below() {
    let lower = layer()
        .file("usr/lib/a", "a")
        .symlink("lib", "usr/lib")
        .dir("sealed")
        .mode(0o555)
        .file("one", "first")
        .hard_link("two", "one")
        .hard_link("three", "one");
    let upper = layer()
        .file("lib/b", "b")
        .hard_link("a", "/lib/a")
        .file("sealed/new", "")
        .file("one", "second")
        .hard_link("one", "one")
        .file(".wh..wh.plnk/7", "aufs")
        .hard_link("shared", ".wh..wh.plnk/7");
    let mount = mount([lower, upper]);
    assert!(mount.stat("lib").is_symlink());
    assert_eq!(mount.read("usr/lib/b"), "b");
    assert_eq!(
        (mount.stat("a").nlink(), mount.stat("a").ino()),
        (2, mount.stat("usr/lib/a").ino())
    );
    assert_eq!((mount.stat("sealed").mode(), &*mount.read("sealed/new")), (0o40_555, ""));
    assert_eq!((&*mount.read("one"), mount.stat("one").nlink()), ("second", 1));
    assert_eq!((&*mount.read("two"), mount.stat("two").nlink()), ("first", 2));
    assert_eq!((&*mount.read("shared"), mount.stat("shared").nlink()), ("aufs", 1));
}

#[test]
fn no_path_leads_out_of_the_root() {
    let workspace = Workspace::new();
    let outside = workspace.write("outside/victim", "safe");
    let directory = outside.parent().unwrap().to_str().unwrap();
    let hostile = layer()
        .file("../../a", "")
        .symlink("up", "../../..")
        .file("up/b", "")
        .symlink("host", directory)
        .file("host/victim", "overwritten");
    let mount = Mount::image(&workspace.import(&image_of([hostile])).unwrap());
    assert_eq!(mount.files(), ["a", "b", "host", &format!("{}/victim", &directory[1..]), "up"]);
    assert_eq!(fs::read_to_string(&outside).unwrap(), "safe");

    let link = layer().hard_link("stolen", outside.to_str().unwrap());
    assert_error(
        workspace.import(&image_of([link])),
        "stolen: it is a hard link to a file that does not",
    );
}

#[test]
fn a_layer_cannot_steer_overlayfs() {
    let upper = layer()
        .dir("d")
        .xattr("trusted.overlay.redirect", "/x")
        .xattr("com.apple.x", "")
        .xattr("user.a", "")
        .char_device("whiteout", 0, 0);
    let mount = mount([layer().file("whiteout", ""), upper]);
    assert_eq!(Vec::from_iter(xattrs(&mount.path("d")).into_keys()), ["user.a"]);
    assert!(mount.files().is_empty());
}

#[test]
fn each_of_gnu_tars_formats_keeps_long_names_and_sparse_files() {
    let workspace = Workspace::new();
    let long = "n".repeat(200);
    workspace.shell(
        &format!(
            "mkdir -p tree/{long} && cd tree && ln -s {long}/{long} link
            truncate -s 3M {long}/{long}
            for block in $(seq 0 4 240); do
                echo $block | dd of={long}/{long} bs=4k seek=$block conv=notrunc status=none
            done
            truncate -s 1M hole && echo after >other
            touch -h -d @1234567890 * */* && touch -d @-5 hole"
        ),
        "coreutils",
    );
    for format in ["gnu", "pax --sparse-version=0.0", "pax --sparse-version=0.1", "pax"] {
        workspace.shell(&format!("tar -cSf layer.tar -C tree --format={format} ."), "tar");
        let tar = fs::read(workspace.path("layer.tar")).unwrap();
        assert!(tar.len() < 1 << 20, "{format} is not sparse");
        let image = workspace.import(&ImageBuilder::new().tar_layer(tar)).unwrap();
        Mount::image(&image).assert_same_as(&workspace.path("tree"));
    }
}

#[test]
fn deleted_data_and_zeroes_take_no_space() {
    let secret = b"top secret".repeat(400_000);
    let lower = layer()
        .file("before", "1")
        .file("replaced", secret.clone())
        .file("d/deleted", secret.clone())
        .file("zeroes", vec![0; 8 << 20])
        .file("twice", &secret[..5000])
        .file("twice", "2");
    let upper = layer().file("replaced", "3").file(".wh.d", "");
    let workspace = Workspace::new();
    let image = workspace.import(&image_of([lower, upper])).unwrap();
    assert!(image.root.metadata().unwrap().blocks() * 512 < 64 << 10);
    assert!(!fs::read(&image.root).unwrap().windows(10).any(|bytes| bytes == b"top secret"));
    let mount = Mount::image(&image);
    assert_eq!(["before", "twice", "replaced"].map(|name| mount.read(name)), ["1", "2", "3"]);
    assert!(fs::read(mount.path("zeroes")).unwrap() == vec![0; 8 << 20]);
}

#[test]
fn the_file_is_fit_for_dax_and_depends_on_the_id_alone() {
    let workspaces = [Workspace::new(), Workspace::new()];
    let first = workspaces[0].import(&sample(1)).unwrap();
    let plain = sample(1).compression(turnstile_image::testing::Compression::None);
    let second = workspaces[1].import(&plain).unwrap();
    let bytes = fs::read(&first.root).unwrap();
    assert!(bytes == fs::read(&second.root).unwrap());
    let [one, two] = [&first, &second].map(|image| image.root.metadata().unwrap());
    assert_eq!(one.modified().unwrap(), two.modified().unwrap());
    assert_eq!((one.mode(), one.size() % (2 << 20)), (0o100_444, 0));
    assert!(bytes.chunks(4096).any(|block| block.starts_with(b"root:x:0:0")));

    let other = workspaces[0].import(&sample(1).cmd(&["other"])).unwrap();
    assert_ne!(fs::read(other.root).unwrap()[..4096], bytes[..4096]);
}

#[test]
fn a_bad_layer_is_refused_by_name_and_leaves_nothing() {
    let workspace = Workspace::new();
    for (bad, reason) in [
        (layer().symlink("a", "b").symlink("b", "a").file("a/x", ""), "a/x: its path has a loop"),
        (layer().file("a", "").file("a/x", ""), "a/x: a parent of it is not a directory"),
        (layer().dir("d").hard_link("a", "d"), "a: it is a hard link to a directory"),
        (layer().file("n".repeat(256), ""), "more than 255 bytes"),
        (layer().file("a/".repeat(3000), ""), "more than 4095 bytes"),
        (layer().file("/", ""), "the root is no directory"),
        (layer().symlink("\x1b[2J", ""), "\\u{1b}[2J: it is a link to nothing"),
        (layer().char_device("a", 4096, 0), "a: its device number"),
        (layer().file("a", "").xattr("user.a", vec![1; 65_536]), "a: its extended attributes"),
    ] {
        let error = assert_error(workspace.import(&image_of([layer(), bad])), reason);
        assert!(error.to_string().contains("layout: layer 2 of 2: "), "{error}");
    }
    assert_error(
        workspace.import(&ImageBuilder::new().tar_layer(noise(1, 2000))),
        "no tar archive",
    );
    workspace.assert_holds_no_image();
}

#[test]
fn account_files_are_found_through_links_and_bounded() {
    let workspace = Workspace::new();
    let accounts = |layer| workspace.import(&image_of([layer])).unwrap().account_files().unwrap();
    let linked = layer().symlink("etc", "/real").symlink("real/passwd", "../../p").file("p", "a\n");
    assert_eq!(accounts(linked.file("real/group", "b\n")), ("a\n".into(), "b\n".into()));
    assert_eq!(
        accounts(layer().symlink("etc/passwd", "/etc/passwd").dir("etc/group")),
        Default::default()
    );
    let (passwd, _) = accounts(layer().file("etc/passwd", "ab\n".repeat(2 << 20)));
    assert!(passwd == "ab\n".repeat((4 << 20) / 3));
}
