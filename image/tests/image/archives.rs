//! Archives and layouts, as the usual programs write them.

use std::fs;

use serde_json::json;
use turnstile_image::testing::{ImageBuilder, LayerBuilder};
use turnstile_image::{RunConfig, Source};

use crate::mount::Mount;
use crate::workspace::*;

const SKOPEO_COPY: &str = "skopeo --insecure-policy copy --quiet";

/// Imports `name` from nothing, and checks that it is `sample`.
fn assert_is_sample(workspace: &Workspace, name: &str) {
    let image = workspace.get(name).unwrap();
    assert_eq!(Mount::image(&image).files(), ["etc/big", "etc/passwd"], "{name}");
    assert_eq!(image.config.cmd, ["run"]);
    workspace.store.remove(&image.id).unwrap();
}

#[test]
fn archives_of_skopeo_are_read_plain_or_compressed() {
    let workspace = Workspace::new();
    sample(1).write_layout(workspace.path("layout"));
    for kind in ["docker", "oci"] {
        workspace
            .shell(&format!("{SKOPEO_COPY} oci:layout {kind}-archive:{kind}.tar:app:1"), "skopeo");
        workspace.shell(&format!("gzip -k {kind}.tar; zstd -q {kind}.tar"), "zstd");
        for suffix in ["", ".gz", ".zst", ":app:1", ".gz:docker.io/library/app:1"] {
            assert_is_sample(&workspace, &format!("{kind}.tar{suffix}"));
        }
    }
    assert_eq!(files_below(&workspace.path("store")), ["names.json", "version"]);
}

#[test]
fn layers_may_be_zstd_in_one_frame_or_many() {
    let workspace = Workspace::new();
    sample(1).write_layout(workspace.path("layout"));
    for (name, format) in [("one", "zstd"), ("many", "zstd:chunked")] {
        let flags = format!("--dest-compress --dest-compress-format {format}");
        workspace.shell(&format!("{SKOPEO_COPY} {flags} oci:layout oci:{name}"), "skopeo");
        let layer = &manifest(&workspace.path(name))["layers"][0];
        assert!(
            fs::read(blob_path(&workspace.path(name), layer)).unwrap().starts_with(b"\x28\xb5")
        );
        assert_is_sample(&workspace, name);
    }
}

#[test]
fn an_image_that_umoci_builds_is_read_with_its_settings() {
    let workspace = Workspace::new();
    workspace.shell(
        "umoci init --layout layout; umoci new --image layout:1; umoci unpack --image layout:1 a
        mkdir -p a/rootfs/d/e; echo 1 >a/rootfs/d/e/f; echo 2 >a/rootfs/g; ln a/rootfs/g a/rootfs/h
        umoci repack --refresh-bundle --image layout:1 a
        rm -r a/rootfs/d/e; echo 3 >a/rootfs/d/e; umoci repack --image layout:1 a
        umoci config --image layout:1 --config.entrypoint e --config.cmd c --config.env A=b \
            --config.user u:g --config.workingdir /w --config.stopsignal SIGINT",
        "umoci",
    );
    let image = workspace.get("layout").unwrap();
    let expected = RunConfig {
        entrypoint: vec!["e".into()],
        cmd: vec!["c".into()],
        env: vec!["A=b".into()],
        user: Some("u:g".into()),
        workdir: Some("/w".into()),
        stop_signal: Some("SIGINT".into()),
    };
    assert_eq!(image.config, expected);
    Mount::image(&image).assert_same_as_umoci(&workspace, "layout:1");

    workspace.shell("umoci init --layout empty", "umoci");
    assert_error(workspace.get("empty"), "it holds no image");
    workspace.shell("umoci new --image empty:1", "umoci");
    assert_eq!(workspace.get("empty").unwrap().config, RunConfig::default());
}

#[test]
fn several_images_need_a_name() {
    let workspace = Workspace::new();
    let layout = workspace.path("a:b");
    let one = sample(1).name("one").write_layout(&layout);
    sample(1).name("same").write_layout(&layout);
    assert_eq!(workspace.get("a:b").unwrap().id, one);

    let two = sample(2).name("example.test/two:2").write_layout(&layout);
    let error = assert_error(workspace.get("a:b"), "one of example.test/two:2, one, same");
    assert!(error.is_configuration());
    assert!(
        assert_error(workspace.get("a:b:three"), "no image called \"three\"").is_configuration()
    );
    assert_eq!(workspace.get("a:b:one").unwrap().id, one);
    assert_eq!(workspace.get("a:b:example.test/two:2").unwrap().id, two);
}

/// Since Docker 25, `docker save` writes a layout with a `manifest.json` that points into it.
#[test]
fn an_archive_may_be_both_a_layout_and_dockers() {
    let workspace = Workspace::new();
    let layout = workspace.path("layout");
    sample(1).architecture("arm64").name("arm").write_layout(&layout);
    let amd64 = sample(2).write_layout(&layout);
    let mut saved = Vec::new();
    for (entry, tag) in index_entries(&layout).iter().zip(["app:arm", "app:latest"]) {
        let manifest = read_json(&blob_path(&layout, entry));
        let name = |blob| blob_path("".as_ref(), blob);
        let layers: Vec<_> = manifest["layers"].as_array().unwrap().iter().map(name).collect();
        saved.push(
            json!({"Config": name(&manifest["config"]), "RepoTags": [tag], "Layers": layers}),
        );
    }
    let save = |entries: &[serde_json::Value]| {
        workspace.write("layout/manifest.json", json!(entries).to_string());
        workspace.shell("tar -cf saved.tar -C layout .", "tar");
    };
    save(&saved);
    assert_error(workspace.get("saved.tar"), "one of app:arm, app:latest");
    assert_error(workspace.get("saved.tar:app:arm"), "only for linux/arm64");
    assert_is_sample(&workspace, "saved.tar:app");

    // Saved on arm64, `manifest.json` has that platform alone.
    merge_as_platforms(&layout, &["linux/arm64", "linux/amd64"]);
    save(&saved[..1]);
    assert_eq!(workspace.get("saved.tar").unwrap().id, amd64);
}

#[test]
fn an_old_archive_may_link_one_layer_to_another() {
    let workspace = Workspace::new();
    let layer = LayerBuilder::new().file("a", "1");
    ImageBuilder::new().layer(layer.clone()).layer(layer).write_layout(workspace.path("layout"));
    workspace.shell(&format!("{SKOPEO_COPY} oci:layout docker-archive:old.tar"), "skopeo");
    workspace.shell("mkdir old; tar -xf old.tar -C old; mkdir old/second", "tar");
    let mut entries = read_json(&workspace.path("old/manifest.json"));
    let first = entries[0]["Layers"][0].as_str().unwrap().to_owned();
    entries[0]["Layers"][1] = "second/layer.tar".into();
    workspace.write("old/manifest.json", entries.to_string());
    workspace
        .shell(&format!("ln -s ../{first} old/second/layer.tar; tar -cf old.tar -C old ."), "tar");
    assert_eq!(Mount::image(&workspace.get("old.tar").unwrap()).read("a"), "1");
}

#[test]
fn an_index_gives_plain_linux_amd64_or_lists_its_platforms() {
    let workspace = Workspace::new();
    let write = |name: &str, platforms: &[&str]| {
        let layout = workspace.path(name);
        let write_one = |platform: &&str| {
            ImageBuilder::new().user(platform).name(platform).write_layout(&layout)
        };
        let ids: Vec<_> = platforms.iter().map(write_one).collect();
        merge_as_platforms(&layout, platforms);
        ids
    };
    let ids = write("good", &["unknown/unknown", "windows/amd64", "linux/amd64/v3", "linux/amd64"]);
    assert_eq!(workspace.get("good").unwrap().id, ids[3]);
    write("bad", &["linux/arm/v7", "unknown/unknown", "linux/s390x"]);
    let error =
        assert_error(workspace.get("bad"), "linux/amd64, only for linux/arm/v7, linux/s390x");
    assert!(error.is_configuration());
}

#[test]
fn every_digest_is_checked() {
    let workspace = Workspace::new();
    let layout = workspace.path("layout");
    sample(1).write_layout(&layout);
    let original = manifest(&layout);
    for blob in [&index_entries(&layout)[0], &original["config"], &original["layers"][0]] {
        let path = blob_path(&layout, blob);
        let good = fs::read(&path).unwrap();
        let mut bad = good.clone();
        bad[good.len() / 2] ^= 1;
        fs::write(&path, bad).unwrap();
        let digest = blob["digest"].as_str().unwrap();
        assert_error(workspace.get("layout"), &format!("does not match its digest {digest}"));
        fs::write(&path, good).unwrap();
    }
    // These blobs are sound, but not the layers that the configuration names.
    edit_manifest(&layout, |manifest| manifest["layers"].as_array_mut().unwrap().reverse());
    assert_error(workspace.get("layout"), "layer 1 of 2: the content does not match its digest");
    edit_manifest(&layout, |manifest| manifest["layers"] = json!(null));
    assert_error(workspace.get("layout"), "lists 0 layers, but its configuration 2");
    edit_manifest(&layout, |manifest| {
        manifest["config"]["mediaType"] = "application/x-chart".into()
    });
    assert_error(workspace.get("layout"), "an artifact of the type application/x-chart");
    workspace.assert_holds_no_image();
}

#[test]
fn what_is_no_image_is_refused_by_name() {
    let workspace = Workspace::new();
    sample(1).write_layout(workspace.path("layout"));
    workspace.shell(
        "mkdir plain; mkfifo fifo; seq 1000 >text; touch empty; tar -cf export.tar text
        tar -cf whole.tar -C layout .; head -c 100000 whole.tar >cut.tar
        gzip <whole.tar | head -c 100000 >cut.tgz; printf '\\3757zXZ\\0' >a.xz",
        "tar",
    );
    for (name, reason) in [
        ("missing", "No such file"),
        ("plain", "has no file oci-layout"),
        ("fifo", "not a regular file"),
        ("text", "no tar archive"),
        ("empty", "neither index.json nor manifest.json"),
        ("export.tar", "not `docker export`"),
        ("cut.tar", "cut short"),
        ("cut.tgz", "cut.tgz: "),
        ("a.xz", "compressed with xz"),
    ] {
        let error = assert_error(workspace.get(name), reason);
        assert!(error.to_string().contains(name), "{error}");
    }
    assert!(assert_error(Source::parse("Alpine".as_ref()), "lower case").is_configuration());
    workspace.assert_holds_no_image();
}

#[test]
fn a_bare_name_is_a_path_only_if_it_is_a_file_or_a_layout() {
    let workspace = Workspace::new();
    let id = sample(1).write_layout(workspace.path("layout"));
    workspace.shell("mkdir alpine; tar -cf Image.tar -C layout .", "tar");
    for source in ["layout", "layout/", "layout:latest", "Image.tar", "alpine/../Image.tar"] {
        assert_gives(&mut workspace.driver("get", source), &id);
    }
    let mut hub = workspace.driver("get", "alpine");
    assert_fails(
        hub.env("TURNSTILE_REGISTRY_MIRRORS", ""),
        "registry-1.docker.io through the proxy",
    );
}
