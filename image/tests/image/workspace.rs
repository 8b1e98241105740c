//! A test's directory, with a store in it.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;
use turnstile_image::testing::{ImageBuilder, LayerBuilder, Response, Server, run};
use turnstile_image::{Error, Image, Silent, Source, Store};

pub struct Workspace {
    directory: TempDir,
    pub store: Store,
    /// A proxy that refuses everything, so that no pull can leave loopback.
    dead_end: Server,
}

impl Workspace {
    pub fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(directory.path().join("store")).unwrap();
        Self { directory, store, dead_end: Server::start(None, |_| Response::new(403, "")) }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Writes the file `name`, and makes its parents.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Runs a shell's `script` in the directory. It needs the Debian package `package`.
    pub fn shell(&self, script: &str, package: &str) -> String {
        let script = format!("trap '[ $? != 127 ] || echo install {package} >&2' EXIT; {script}");
        let mut shell = Command::new("sh");
        let output = run(shell.args(["-ec", &script]).current_dir(&self.directory), "dash");
        String::from_utf8(output).unwrap().trim().into()
    }

    /// Gets the archive or layout `name` in the directory, which may end in `:NAME`.
    pub fn get(&self, name: &str) -> Result<Image, Error> {
        get(&self.store, self.path(name))
    }

    /// Imports `image` through the layout `layout`.
    pub fn import(&self, image: &ImageBuilder) -> Result<Image, Error> {
        image.write_layout(self.path("layout"));
        self.get("layout")
    }

    /// A command for the driver, whose home is the directory and which trusts no authority.
    pub fn driver(&self, verb: &str, source: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_turnstile-image-driver"));
        command.arg(self.path("store")).args([verb, source]).current_dir(&self.directory);
        command.env_clear().env("HOME", self.directory.path()).env("SSL_CERT_FILE", "/dev/null");
        for name in ["HTTP_PROXY", "HTTPS_PROXY"] {
            command.env(name, self.dead_end.host());
        }
        command
    }

    pub fn pull(&self, source: &str) -> Command {
        self.driver("pull", source)
    }

    #[track_caller]
    pub fn assert_holds_no_image(&self) {
        assert_eq!(files_below(&self.path("store")), ["version"]);
    }
}

pub fn get(store: &Store, source: impl AsRef<OsStr>) -> Result<Image, Error> {
    store.get(&Source::parse(source.as_ref())?, &Silent)
}

/// Runs the driver, which must give the image `id`. Returns its events and warnings.
#[track_caller]
pub fn assert_gives(driver: &mut Command, id: &str) -> String {
    let output = driver.output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{stderr}");
    assert_eq!(String::from_utf8(output.stdout).unwrap().trim(), id);
    stderr
}

/// Runs the driver, which must fail with an error that has `text` in it. Returns its stderr.
#[track_caller]
pub fn assert_fails(driver: &mut Command, text: &str) -> String {
    let output = driver.output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{stderr}");
    assert!(stderr.lines().last().unwrap().contains(text), "{stderr}");
    stderr
}

#[track_caller]
pub fn assert_error<T: std::fmt::Debug>(result: Result<T, Error>, text: &str) -> Error {
    let error = result.unwrap_err();
    assert!(error.to_string().contains(text), "{error}");
    error
}

/// The sorted relative paths of all but the directories below `directory`.
pub fn files_below(directory: &Path) -> Vec<String> {
    let mut find = Command::new("find");
    let found = run(find.arg(directory).args(["!", "-type", "d", "-printf", "%P\n"]), "findutils");
    let mut files: Vec<_> = String::from_utf8_lossy(&found).lines().map(String::from).collect();
    files.sort();
    files
}

/// Bytes that do not compress.
pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// An image of two layers, which differs for each `seed`.
pub fn sample(seed: u64) -> ImageBuilder {
    let lower =
        LayerBuilder::new().dir("etc").file("etc/big", noise(seed, 300_000)).file("old", "1");
    let upper = LayerBuilder::new().file(".wh.old", "").file("etc/passwd", "root:x:0:0::/:\n");
    ImageBuilder::new().layer(lower).layer(upper).cmd(&["run"])
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// The file of the blob that `descriptor` describes.
pub fn blob_path(layout: &Path, descriptor: &Value) -> PathBuf {
    layout.join("blobs").join(descriptor["digest"].as_str().unwrap().replace(':', "/"))
}

/// Adds a blob to a layout, and returns its descriptor.
pub fn add_blob(layout: &Path, media_type: &str, content: &[u8]) -> Value {
    let digest = turnstile_image::testing::sha256(content);
    let descriptor =
        serde_json::json!({"mediaType": media_type, "digest": digest, "size": content.len()});
    fs::write(blob_path(layout, &descriptor), content).unwrap();
    descriptor
}

/// The entries of a layout's index.
pub fn index_entries(layout: &Path) -> Vec<Value> {
    read_json(&layout.join("index.json"))["manifests"].as_array().unwrap().clone()
}

pub fn set_index_entries(layout: &Path, entries: &[Value]) {
    let index = serde_json::json!({"schemaVersion": 2, "manifests": entries});
    fs::write(layout.join("index.json"), index.to_string()).unwrap();
}

/// The manifest of a layout's first image.
pub fn manifest(layout: &Path) -> Value {
    read_json(&blob_path(layout, &index_entries(layout)[0]))
}

/// Changes the manifest of a layout's only image.
pub fn edit_manifest(layout: &Path, edit: impl FnOnce(&mut Value)) {
    let mut manifest = manifest(layout);
    edit(&mut manifest);
    let media_type = manifest["mediaType"].as_str().unwrap();
    set_index_entries(layout, &[add_blob(layout, media_type, manifest.to_string().as_bytes())]);
}

/// Makes the images of a layout the platforms of one image, such as `linux/amd64/v3`.
pub fn merge_as_platforms(layout: &Path, platforms: &[&str]) {
    const INDEX: &str = "application/vnd.oci.image.index.v1+json";
    let mut entries = index_entries(layout);
    for (entry, platform) in entries.iter_mut().zip(platforms) {
        entry.as_object_mut().unwrap().remove("annotations");
        for (key, value) in ["os", "architecture", "variant"].iter().zip(platform.split('/')) {
            entry["platform"][key] = value.into();
        }
    }
    let index = serde_json::json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": entries});
    set_index_entries(layout, &[add_blob(layout, INDEX, index.to_string().as_bytes())]);
}
