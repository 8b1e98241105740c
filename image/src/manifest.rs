//! The JSON documents of an image: indexes, manifests and the configuration.
//!
//! The outer types are more lenient than those of `oci-spec`, since programs written in Go give
//! `null` for an empty list.

use oci_spec::image::{Arch, Config, Descriptor, Digest, Os, Platform};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};

/// Twice the size of manifest that the distribution specification asks clients to accept.
pub(crate) const MAX_DOCUMENT_LEN: u64 = 8 << 20;
const MAX_INDEX_DEPTH: usize = 8;
/// Each layer is an open file during an import. Docker stops at 125.
pub(crate) const MAX_LAYERS: usize = 512;

const CONFIG_TYPES: [&str; 3] = [
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
    "application/octet-stream",
];

pub(crate) fn parse<T: DeserializeOwned>(json: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(json)
        .map_err(|error| Error::origin(format_args!("{what} is malformed: {error}")))
}

/// An index or a manifest, in OCI's form or Docker's.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Document {
    schema_version: Option<u32>,
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

/// The blobs of one image.
pub(crate) struct Manifest {
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

impl Manifest {
    /// Follows indexes from `json` down to the manifest for linux/amd64. `fetch` checks digests.
    pub(crate) fn resolve(
        mut json: Vec<u8>,
        fetch: impl Fn(&Descriptor) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        for _ in 0..MAX_INDEX_DEPTH {
            let document: Document = parse(&json, "the manifest")?;
            if document.schema_version == Some(1) {
                return Err(Error::origin(
                    "the manifest is of Docker's obsolete schema 1; push the image again",
                ));
            }
            if let Some(config) = document.config {
                return Self::new(config, document.layers.unwrap_or_default());
            }
            json = fetch(choose_platform(&document.manifests.unwrap_or_default())?)?;
        }
        Err(Error::origin(format_args!("indexes are nested more than {MAX_INDEX_DEPTH} deep")))
    }

    fn new(config: Descriptor, layers: Vec<Descriptor>) -> Result<Self> {
        let config_type = config.media_type().to_string();
        if !CONFIG_TYPES.contains(&config_type.as_str()) {
            return Err(Error::configuration(format_args!(
                "it is no container image, but an artifact of the type {config_type}"
            )));
        }
        for layer in &layers {
            let layer_type = layer.media_type().to_string();
            if layer_type.ends_with("+encrypted") {
                return Err(Error::origin("its layers are encrypted; decrypt it with skopeo"));
            }
        }
        Ok(Self { config, layers })
    }
}

pub(crate) fn annotation<'a>(entry: &'a Descriptor, key: &str) -> Option<&'a str> {
    Some(entry.annotations().as_ref()?.get(key)?)
}

/// Whether an entry of an index is something to run, and not an attestation or a signature.
pub(crate) fn is_image(entry: &Descriptor) -> bool {
    let is_unknown = |platform: &Platform| platform.os().to_string() == "unknown";
    let is_artifact = |kind: &_| !CONFIG_TYPES.contains(&ToString::to_string(kind).as_str());
    annotation(entry, "vnd.docker.reference.type").is_none()
        && annotation(entry, "io.containerd.manifest.subject").is_none()
        && !entry.platform().as_ref().is_some_and(is_unknown)
        && !entry.artifact_type().as_ref().is_some_and(is_artifact)
}

/// Picks the entry for linux/amd64 that asks least of the CPU, or else one that names no platform.
pub(crate) fn choose_platform(entries: &[Descriptor]) -> Result<&Descriptor> {
    let mut candidates = Vec::new();
    let mut others = Vec::new();
    for entry in entries.iter().filter(|entry| is_image(entry)) {
        let Some(platform) = entry.platform() else {
            candidates.push(((true, ""), entry));
            continue;
        };
        let variant = platform.variant().as_deref().unwrap_or_default();
        if *platform.os() == Os::Linux && *platform.architecture() == Arch::Amd64 {
            candidates.push(((false, variant), entry));
        } else {
            let name = format!("{}/{}/{variant}", platform.os(), platform.architecture());
            others.push(name.trim_end_matches('/').to_owned());
        }
    }
    others.dedup();
    match candidates.into_iter().min_by_key(|(rank, _)| *rank) {
        Some((_, entry)) => Ok(entry),
        None if others.is_empty() => Err(Error::origin("its index lists no image")),
        None => Err(wrong_platform(&others.join(", "))),
    }
}

fn wrong_platform(platforms: &str) -> Error {
    Error::configuration(format_args!("it has no image for linux/amd64, only for {platforms}"))
}

/// An image's configuration, whose digest is the image's ID.
#[derive(Deserialize)]
pub(crate) struct ImageConfig {
    pub created: Option<String>,
    os: Option<String>,
    architecture: Option<String>,
    config: Option<Config>,
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<Digest>>,
}

impl ImageConfig {
    /// Refuses an image for another platform.
    pub(crate) fn parse(json: &[u8]) -> Result<Self> {
        let config: Self = parse(json, "the image's configuration")?;
        let os = non_empty(&config.os).unwrap_or("linux".into());
        let architecture = non_empty(&config.architecture).unwrap_or("amd64".into());
        if os != "linux" || !matches!(architecture.as_str(), "amd64" | "x86_64") {
            return Err(wrong_platform(&format!("{os}/{architecture}")));
        }
        Ok(config)
    }

    /// The digest of each layer's uncompressed tar stream.
    pub(crate) fn diff_ids(&self) -> &[Digest] {
        self.rootfs.diff_ids.as_deref().unwrap_or_default()
    }

    pub(crate) fn run_config(&self) -> RunConfig {
        let Some(config) = &self.config else {
            return RunConfig::default();
        };
        RunConfig {
            entrypoint: config.entrypoint().clone().unwrap_or_default(),
            cmd: config.cmd().clone().unwrap_or_default(),
            env: config.env().clone().unwrap_or_default(),
            user: non_empty(config.user()),
            workdir: non_empty(config.working_dir()),
            stop_signal: non_empty(config.stop_signal()),
        }
    }
}

fn non_empty(text: &Option<String>) -> Option<String> {
    text.clone().filter(|text| !text.is_empty())
}

/// How an image asks to be run. An empty string in the image is `None` here.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RunConfig {
    /// `ENTRYPOINT`: the words that come before the command.
    pub entrypoint: Vec<String>,
    /// `CMD`: the command, if the user gives none.
    pub cmd: Vec<String>,
    /// `ENV`, each as `NAME=VALUE`.
    pub env: Vec<String>,
    /// `USER`, as `USER[:GROUP]`, by name or number.
    pub user: Option<String>,
    /// `WORKDIR`.
    pub workdir: Option<String>,
    /// `STOPSIGNAL`, by name or number.
    pub stop_signal: Option<String>,
}
