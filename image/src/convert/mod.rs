//! Flattens an image's layers into one erofs file.
//!
//! A layer passes through up to four threads, which check its digest, decompress it, check its
//! diff ID, and write its files. Only the tree's names and attributes stay in memory.

mod changeset;
mod pipe;
mod tree;

use std::fs::{File, Permissions};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::thread::{self, Scope};
use std::time::{Duration, SystemTime};

use oci_spec::image::Digest;

use crate::compression::Compression;
use crate::digest::{self, Verified};
use crate::erofs::{self, Content, Writer};
use crate::error::{Error, InStore, Result};
use crate::origin::Layer;
use crate::progress::{Event, Progress};
use changeset::Flattener;
use pipe::Pipe;
use tree::Tree;

/// Every erofs file's modification time, since the epoch. A snapshot knows its root by this too.
const MTIME: Duration = Duration::from_secs(1_000_000_000);
const MAX_ACCOUNT_FILE_LEN: u64 = 4 << 20;
const READ_LEN: usize = 128 << 10;

/// The image's `/etc/passwd` and `/etc/group`, empty where it has none.
pub(crate) struct Accounts {
    pub passwd: Vec<u8>,
    pub group: Vec<u8>,
}

/// Writes the image `id` to the new file `path`, and syncs it. The result depends on `id` alone.
pub(crate) fn convert(
    id: &str,
    layers: Vec<Layer>,
    diff_ids: &[Digest],
    path: &Path,
    progress: &dyn Progress,
) -> Result<Accounts> {
    let file = File::create_new(path).in_store("create", path)?;
    let mut flattener = Flattener { tree: Tree::new(), writer: Writer::new(file), path };
    let count = layers.len();
    for (number, (layer, diff_id)) in (1..).zip(layers.into_iter().zip(diff_ids)) {
        progress.report(Event::Converting { layer: number, layers: count });
        log::debug!("converting layer {number} of {count}, {diff_id}");
        thread::scope(|scope| {
            flattener.apply(open(scope, &layer, diff_id).map_err(Error::origin)?)
        })
        .map_err(|error| root_cause(error, &layer))
        .map_err(|error| error.context(format_args!("layer {number} of {count}")))?;
    }

    let Flattener { mut tree, writer, .. } = flattener;
    let file = erofs::finish(writer, tree.inodes(), uuid(id)).in_store("write", path)?;
    seal(&file).in_store("write", path)?;
    Ok(Accounts {
        passwd: read_account_file(&mut tree, &file, b"passwd").in_store("read", path)?,
        group: read_account_file(&mut tree, &file, b"group").in_store("read", path)?,
    })
}

/// The layer's tar stream, which fails at its end if a digest is wrong.
fn open<'scope>(
    scope: &'scope Scope<'scope, '_>,
    layer: &Layer,
    diff_id: &Digest,
) -> io::Result<Pipe<'scope>> {
    let blob = layer.blob.clone();
    let compression = Compression::detect(&blob)?;
    let is_plain = compression == Compression::None;
    let mut stream = match &layer.unchecked_digest {
        Some(digest) if !is_plain || digest != diff_id => {
            compression.decoder(Pipe::spawn(scope, "image-digest", Verified::new(blob, digest)?)?)
        }
        _ => compression.decoder(BufReader::with_capacity(READ_LEN, blob)),
    };
    if !is_plain {
        stream = Box::new(Pipe::spawn(scope, "image-inflate", stream)?) as Box<dyn Read + Send>;
    }
    Pipe::spawn(scope, "image-diff-id", Verified::new(stream, diff_id)?)
}

/// A damaged blob upsets the decoder before its digest is reached, but the digest says more.
fn root_cause(error: Error, layer: &Layer) -> Error {
    if !error.is_store()
        && let Some(digest) = &layer.unchecked_digest
        && let Err(mismatch) = digest::verify(layer.blob.clone(), digest)
    {
        return Error::origin(mismatch);
    }
    error
}

/// A UUID of version 8 (RFC 9562, 5.8) from the hash of the image's ID.
fn uuid(id: &str) -> [u8; 16] {
    let mut uuid = [0; 16];
    uuid.copy_from_slice(
        &ring::digest::digest(&ring::digest::SHA256, id.as_bytes()).as_ref()[..16],
    );
    uuid[6] = uuid[6] & 0x0f | 0x80;
    uuid[8] = uuid[8] & 0x3f | 0x80;
    uuid
}

fn seal(file: &File) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(0o444))?;
    file.set_modified(SystemTime::UNIX_EPOCH + MTIME)?;
    file.sync_all()
}

/// Reads `/etc/NAME` back from the finished `file`. Of a huge one, the first lines are kept.
fn read_account_file(tree: &mut Tree, file: &File, name: &[u8]) -> io::Result<Vec<u8>> {
    let id = tree.find(&[b"etc", name]);
    let Some(Content::File(extent)) = id.map(|id| &tree.inodes()[id].content) else {
        return Ok(Vec::new());
    };
    let len = usize::try_from(extent.len.min(MAX_ACCOUNT_FILE_LEN)).map_err(io::Error::other)?;
    let mut text = vec![0; len];
    file.read_exact_at(&mut text, extent.offset())?;
    if extent.len > MAX_ACCOUNT_FILE_LEN {
        text.truncate(text.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1));
    }
    Ok(text)
}
