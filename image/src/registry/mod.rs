//! Images in a registry (OCI distribution specification, "Pull").

mod challenge;
mod client;
mod credentials;
mod download;
mod proxy;
mod retry;
mod settings;
mod transport;
mod url;

use std::path::Path;
use std::sync::atomic::AtomicBool;

use oci_spec::image::{Descriptor, Digest};
use ureq::http::Uri;

use crate::blob::Blob;
use crate::digest;
use crate::error::{Error, InStore, Result};
use crate::manifest::{MAX_DOCUMENT_LEN, Manifest};
use crate::origin::{Layer, Origin};
use crate::progress::{Event, Progress};
use crate::reference::{DOCKER_HUB, Reference, Version};
use client::Client;
use retry::{Failure, Retries};
#[cfg(feature = "testing")]
pub(crate) use transport::crypto_provider;

const DOCKER_HUB_API: &str = "registry-1.docker.io";
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

/// Calls `import` with the image from each mirror in turn, and last from its own registry, until
/// one call succeeds.
pub(crate) fn pull<T>(
    reference: &Reference,
    progress: &dyn Progress,
    import: impl Fn(&dyn Origin) -> Result<T>,
) -> Result<T> {
    let pull_from = |base| import(&RemoteImage::open(base, reference, progress)?);
    let mut host = reference.registry.as_str();
    let mut mirror_failures = String::new();
    if host == DOCKER_HUB {
        host = DOCKER_HUB_API;
        for mirror in mirrors()? {
            let name = format!("the mirror {}", url::authority(&mirror));
            match pull_from(mirror) {
                Err(error) if !error.is_store() => {
                    let reason = error.context(name).to_string();
                    log::debug!("{reason}");
                    progress.report(Event::Retrying { reason: &reason });
                    mirror_failures += &format!("{reason}; ");
                }
                result => return result,
            }
        }
    }
    let base = format!("https://{host}").parse().map_err(Error::configuration)?;
    pull_from(base).map_err(|error| match mirror_failures.as_str() {
        "" => error,
        failures => error.context(format_args!("{failures}Docker Hub itself")),
    })
}

fn mirrors() -> Result<Vec<Uri>> {
    let (texts, setting) = settings::mirrors()?;
    let mut mirrors = Vec::new();
    for text in texts {
        let scheme = if text.contains("://") { "" } else { "https://" };
        match url::parse(&format!("{scheme}{}/", text.trim().trim_end_matches('/'))) {
            Some(mirror) if mirror.query().is_none() => mirrors.push(mirror),
            _ => {
                return Err(Error::configuration(format_args!(
                    "the mirror {text:?} in {setting} is not of the form https://HOST[:PORT]"
                )));
            }
        }
    }
    Ok(mirrors)
}

struct RemoteImage<'a> {
    client: Client,
    progress: &'a dyn Progress,
    digest: String,
    config: Vec<u8>,
    layers: Vec<Descriptor>,
}

impl<'a> RemoteImage<'a> {
    fn open(base: Uri, reference: &Reference, progress: &'a dyn Progress) -> Result<Self> {
        log::debug!("asking {} for {reference}", url::authority(&base));
        let client = Client::new(base, &reference.repository)?;
        let fetch = |kind: &str, digest: &Digest| {
            fetch_document(&client, &format!("{kind}/{digest}"), Some(digest), progress)
        };
        let (top, digest) = match &reference.version {
            Version::Digest(digest) => (fetch("manifests", digest)?, digest.to_string()),
            Version::Tag(tag) => {
                let top = fetch_document(&client, &format!("manifests/{tag}"), None, progress)?;
                let digest = digest::sha256(&top);
                (top, digest)
            }
        };
        let manifest = Manifest::resolve(top, |entry| fetch("manifests", entry.digest()))?;
        let config = fetch("blobs", manifest.config.digest())?;
        Ok(Self { client, progress, digest, config, layers: manifest.layers })
    }
}

/// Fetches a manifest or a configuration. Without a `digest`, the registry's own is checked.
fn fetch_document(
    client: &Client,
    path: &str,
    digest: Option<&Digest>,
    progress: &dyn Progress,
) -> Result<Vec<u8>> {
    let attempt = || -> Result<Vec<u8>, Failure> {
        let accept = if path.starts_with("manifests/") { MANIFEST_TYPES } else { "*/*" };
        let response = client.get(path, &[("accept", accept)])?;
        let mut stated = response.header("docker-content-digest").and_then(|one| one.parse().ok());
        // Schema 1 has a digest of only a part of it, and is refused later by name.
        if response.header("content-type").is_some_and(|kind| kind.ends_with("prettyjws")) {
            stated = None;
        }
        let content = response.into_bytes(MAX_DOCUMENT_LEN)?;
        if let Some(digest) = digest.or(stated.as_ref()) {
            digest::verify(&content[..], digest)
                .map_err(|error| Error::origin(error).context(path))?;
        }
        Ok(content)
    };
    let cancelled = AtomicBool::new(false);
    let mut retries = Retries::new(progress, &cancelled);
    loop {
        match attempt() {
            Ok(content) => return Ok(content),
            Err(failure) => retries.wait(failure)?,
        }
    }
}

impl Origin for RemoteImage<'_> {
    fn config(&self) -> &[u8] {
        &self.config
    }

    fn digest(&self) -> Option<String> {
        Some(self.digest.clone())
    }

    fn layer_count(&self) -> usize {
        self.layers.len()
    }

    fn layers(&self, staging: &Path) -> Result<Vec<Layer>> {
        download::download_all(&self.client, &self.layers, staging, self.progress)?;
        let mut layers = Vec::new();
        for layer in &self.layers {
            let path = download::blob_path(staging, layer);
            let blob = Blob::open(&path).in_store("open", &path)?;
            layers.push(Layer { blob, unchecked_digest: None });
        }
        Ok(layers)
    }
}
