//! Builds an image, and writes it into an OCI layout.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use flate2::write::GzEncoder;
use ring::digest::{Context, SHA256};
use serde_json::{Value, json};

use super::layer::LayerBuilder;
use crate::digest::{hex, sha256};

/// How an image's layers are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    /// Not at all, which is the quickest to write.
    None,
    /// With gzip, at its fastest level.
    #[default]
    Gzip,
}

/// An image for linux/amd64. The same calls always give the same image.
#[derive(Clone)]
pub struct ImageBuilder {
    name: String,
    compression: Compression,
    layers: Vec<Layer>,
    config: Value,
}

#[derive(Clone)]
enum Layer {
    Entries(LayerBuilder),
    Tar(Vec<u8>),
}

impl Default for ImageBuilder {
    fn default() -> Self {
        let config = json!({
            "created": "2024-01-02T03:04:05Z",
            "os": "linux",
            "architecture": "amd64",
            "config": {},
        });
        Self { name: "latest".into(), compression: Compression::Gzip, layers: Vec::new(), config }
    }
}

impl ImageBuilder {
    /// An image without layers or settings, called `latest` in its layout.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a layer on top.
    pub fn layer(mut self, layer: LayerBuilder) -> Self {
        self.layers.push(Layer::Entries(layer));
        self
    }

    /// Adds an uncompressed tar stream as a layer on top.
    pub fn tar_layer(mut self, tar: impl Into<Vec<u8>>) -> Self {
        self.layers.push(Layer::Tar(tar.into()));
        self
    }

    /// Sets `ENTRYPOINT`.
    pub fn entrypoint(self, words: &[&str]) -> Self {
        self.set("Entrypoint", words)
    }

    /// Sets `CMD`.
    pub fn cmd(self, words: &[&str]) -> Self {
        self.set("Cmd", words)
    }

    /// Sets the whole environment, each variable as `NAME=VALUE`.
    pub fn env(self, variables: &[&str]) -> Self {
        self.set("Env", variables)
    }

    /// Sets `USER`.
    pub fn user(self, user: &str) -> Self {
        self.set("User", user)
    }

    /// Sets `WORKDIR`.
    pub fn workdir(self, directory: &str) -> Self {
        self.set("WorkingDir", directory)
    }

    /// Sets `STOPSIGNAL`.
    pub fn stop_signal(self, signal: &str) -> Self {
        self.set("StopSignal", signal)
    }

    /// Makes the image one for another processor.
    pub fn architecture(mut self, architecture: &str) -> Self {
        self.config["architecture"] = architecture.into();
        self
    }

    /// Sets the image's name in its layout.
    pub fn name(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Sets how the layers are stored.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression, ..self }
    }

    /// Adds the image to the layout `dir`, which is made if need be, in place of any image of its
    /// name. Returns the image's ID.
    pub fn write_layout(&self, dir: impl AsRef<Path>) -> String {
        let dir = dir.as_ref();
        let blobs = dir.join("blobs/sha256");
        fs::create_dir_all(&blobs).unwrap();
        let (layers, diff_ids): (Vec<_>, Vec<_>) =
            self.layers.iter().map(|layer| self.write_layer(layer, &blobs).unwrap()).unzip();

        let mut config = self.config.clone();
        config["history"] = vec![json!({}); diff_ids.len()].into();
        config["rootfs"] = json!({"type": "layers", "diff_ids": diff_ids});
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": write_document(&config, "config.v1+json", &blobs),
            "layers": layers,
        });
        let mut entry = write_document(&manifest, "manifest.v1+json", &blobs);
        entry["annotations"] = json!({"org.opencontainers.image.ref.name": self.name});

        let mut entries = Vec::new();
        if let Ok(index) = fs::read(dir.join("index.json")) {
            let index: Value = serde_json::from_slice(&index).unwrap();
            entries.clone_from(index["manifests"].as_array().unwrap());
        }
        entries.retain(|other| other["annotations"] != entry["annotations"]);
        entries.push(entry);
        let index = json!({"schemaVersion": 2, "manifests": entries});
        fs::write(dir.join("index.json"), index.to_string()).unwrap();
        fs::write(dir.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        sha256(config.to_string().as_bytes())
    }

    fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.config["config"][key] = value.into();
        self
    }

    /// Returns the layer's descriptor and its diff ID. Its files never are all in memory.
    fn write_layer(&self, layer: &Layer, blobs: &Path) -> io::Result<(Value, String)> {
        let mut path = blobs.join("new.tar");
        let mut tar = BufWriter::new(File::create(&path)?);
        match layer {
            Layer::Entries(entries) => entries.write_tar(&mut tar),
            Layer::Tar(bytes) => tar.write_all(bytes)?,
        }
        tar.flush()?;
        let diff_id = hash_file(&path)?;
        let mut digest = diff_id.clone();
        let mut kind = "layer.v1.tar";
        if self.compression == Compression::Gzip {
            let compressed = blobs.join("new.tar.gz");
            let mut encoder =
                GzEncoder::new(File::create(&compressed)?, flate2::Compression::fast());
            io::copy(&mut File::open(&path)?, &mut encoder)?;
            encoder.finish()?;
            fs::remove_file(&path)?;
            path = compressed;
            digest = hash_file(&path)?;
            kind = "layer.v1.tar+gzip";
        }
        let size = path.metadata()?.len();
        fs::rename(path, blobs.join(digest.trim_start_matches("sha256:")))?;
        Ok((descriptor(kind, &digest, size), diff_id))
    }
}

fn descriptor(kind: &str, digest: &str, size: u64) -> Value {
    let media_type = format!("application/vnd.oci.image.{kind}");
    json!({"mediaType": media_type, "digest": digest, "size": size})
}

fn write_document(document: &Value, kind: &str, blobs: &Path) -> Value {
    let text = document.to_string();
    let digest = sha256(text.as_bytes());
    fs::write(blobs.join(digest.trim_start_matches("sha256:")), &text).unwrap();
    descriptor(kind, &digest, text.len() as u64)
}

fn hash_file(path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?;
    let mut context = Context::new(&SHA256);
    let mut buffer = vec![0; 1 << 16];
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(format!("sha256:{}", hex(context.finish().as_ref()))),
            len => context.update(&buffer[..len]),
        }
    }
}
