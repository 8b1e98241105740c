//! Images on this host: OCI layouts, OCI archives, and the archives of `docker save`.

mod choice;
mod files;

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use oci_spec::image::{ANNOTATION_REF_NAME, Descriptor, Digest};
use serde::Deserialize;

use crate::digest;
use crate::error::{Error, Result};
use crate::manifest::{self, Document, ImageConfig, Manifest};
use crate::origin::{Layer, Origin};
use choice::{Candidate, choose};
use files::Files;

const OCI_INDEX: &str = "index.json";
const DOCKER_MANIFEST: &str = "manifest.json";
/// Where Docker and containerd put the whole name. The standard annotation has only the tag.
const ANNOTATION_FULL_NAME: &str = "io.containerd.image.name";

/// A text that changes when the archive or layout at `path` does, and is cheap to find.
pub(crate) fn stamp(path: &Path) -> Result<String> {
    let file = path.metadata().map_err(Error::origin)?;
    if file.is_dir() {
        return Ok(digest::sha256(&Files::Directory(path.into()).read(OCI_INDEX)?));
    }
    let mtime = format!("{}.{:09}", file.mtime(), file.mtime_nsec());
    let ctime = format!("{}.{:09}", file.ctime(), file.ctime_nsec());
    Ok(format!("{} {} {mtime} {ctime}", file.ino(), file.size()))
}

pub(crate) struct LocalImage {
    files: Files,
    contents: Contents,
}

struct Contents {
    config: Vec<u8>,
    digest: Option<String>,
    /// Each layer's file, and its digest if one is known.
    layers: Vec<(String, Option<Digest>)>,
}

impl LocalImage {
    /// Opens the image `name`, or the only one. `scratch` is a directory for large files.
    pub(crate) fn open(path: &Path, name: Option<&str>, scratch: &Path) -> Result<Self> {
        let files = Files::open(path, scratch)?;
        let has_index = files.has(OCI_INDEX);
        // `docker load` goes by manifest.json too. Since Docker 25 there is an index beside it,
        // which alone knows the other platforms of an image.
        let contents = if matches!(files, Files::Archive(_)) && files.has(DOCKER_MANIFEST) {
            match read_docker(&files, name) {
                Err(error) if error.is_configuration() && has_index => {
                    read_oci(&files, name).map_err(|_| error)?
                }
                result => result?,
            }
        } else if has_index {
            read_oci(&files, name)?
        } else {
            return Err(Error::configuration(
                "it is no image: it has neither index.json nor manifest.json; \
                 make one with `docker save`, not `docker export`",
            ));
        };
        Ok(Self { files, contents })
    }
}

impl Origin for LocalImage {
    fn config(&self) -> &[u8] {
        &self.contents.config
    }

    fn digest(&self) -> Option<String> {
        self.contents.digest.clone()
    }

    fn layer_count(&self) -> usize {
        self.contents.layers.len()
    }

    fn layers(&self, _: &Path) -> Result<Vec<Layer>> {
        let mut layers = Vec::new();
        for (name, digest) in &self.contents.layers {
            layers.push(Layer { blob: self.files.blob(name)?, unchecked_digest: digest.clone() });
        }
        Ok(layers)
    }
}

fn read_checked(files: &Files, name: &str, digest: Option<&Digest>) -> Result<Vec<u8>> {
    let content = files.read(name)?;
    if let Some(digest) = digest {
        digest::verify(&content[..], digest).map_err(|error| Error::origin(error).context(name))?;
    }
    Ok(content)
}

/// A parsed digest has no slash, so this stays inside the layout.
fn blob_name(digest: &Digest) -> String {
    format!("blobs/{}/{}", digest.algorithm(), digest.digest())
}

fn read_oci(files: &Files, name: Option<&str>) -> Result<Contents> {
    let index: Document = manifest::parse(&files.read(OCI_INDEX)?, OCI_INDEX)?;
    let mut candidates = Vec::new();
    for entry in index.manifests.unwrap_or_default().into_iter().filter(manifest::is_image) {
        let names = [ANNOTATION_FULL_NAME, ANNOTATION_REF_NAME];
        let names = names.iter().filter_map(|key| manifest::annotation(&entry, key));
        let names: Vec<_> = names.map(String::from).collect();
        let digest = entry.digest().to_string();
        candidates.push(Candidate { names, key: digest.clone(), digest, entry });
    }
    // Entries that differ in their platforms, and not in their names, are one image.
    if let Some(first) = candidates.first()
        && candidates.iter().all(|each| each.names == first.names)
        && candidates[1..].iter().all(|each| each.entry.platform() != first.entry.platform())
    {
        for candidate in &mut candidates {
            candidate.key.clear();
        }
    }
    let entries = choose(candidates, name)?;
    let top = manifest::choose_platform(&entries)?;

    let fetch =
        |blob: &Descriptor| read_checked(files, &blob_name(blob.digest()), Some(blob.digest()));
    let manifest = Manifest::resolve(fetch(top)?, fetch)?;
    let digests = manifest.layers.iter().map(Descriptor::digest);
    Ok(Contents {
        config: fetch(&manifest.config)?,
        digest: Some(top.digest().to_string()),
        layers: digests.map(|digest| (blob_name(digest), Some(digest.clone()))).collect(),
    })
}

/// An entry of `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerEntry {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

fn read_docker(files: &Files, name: Option<&str>) -> Result<Contents> {
    let entries: Option<Vec<DockerEntry>> =
        manifest::parse(&files.read(DOCKER_MANIFEST)?, DOCKER_MANIFEST)?;
    let mut candidates = Vec::new();
    for mut entry in entries.unwrap_or_default() {
        let names = entry.repo_tags.take().unwrap_or_default();
        let key = entry.config.clone();
        let digest = config_digest(&key).map_or(key.clone(), |digest| digest.to_string());
        candidates.push(Candidate { names, digest, key, entry });
    }
    let entry = choose(candidates, name)?.swap_remove(0);
    let config = read_checked(files, &entry.config, config_digest(&entry.config).as_ref())?;
    ImageConfig::parse(&config)?;
    let mut layers = Vec::new();
    for name in entry.layers.unwrap_or_default() {
        let digest = blob_digest(&name);
        layers.push((name, digest));
    }
    Ok(Contents { config, digest: None, layers })
}

fn blob_digest(name: &str) -> Option<Digest> {
    name.strip_prefix("blobs/")?.replacen('/', ":", 1).parse().ok()
}

/// Before Docker 25, the configuration's file is `HEX.json`.
fn config_digest(name: &str) -> Option<Digest> {
    match name.strip_suffix(".json") {
        Some(hex) => format!("sha256:{hex}").parse().ok(),
        None => blob_digest(name).or_else(|| name.parse().ok()),
    }
}
