//! Computes and checks the digests by which OCI names content.

use std::io::{self, Read};

use oci_spec::image::{Digest, DigestAlgorithm};
use ring::digest::{Context, SHA256, SHA384, SHA512};

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(crate) fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// `sha256:` and the hash of `bytes`.
pub(crate) fn sha256(bytes: &[u8]) -> String {
    format!("sha256:{}", hex(ring::digest::digest(&SHA256, bytes).as_ref()))
}

/// Reads `content` to its end, and fails unless it has the digest `expected`.
pub(crate) fn verify(content: impl Read, expected: &Digest) -> io::Result<()> {
    io::copy(&mut Verified::new(content, expected)?, &mut io::sink()).map(drop)
}

/// A hash in progress, and the digest that it must come to.
pub(crate) struct Verifier {
    context: Context,
    expected: Digest,
}

impl Verifier {
    pub(crate) fn new(expected: &Digest) -> io::Result<Self> {
        let algorithm = match expected.algorithm() {
            DigestAlgorithm::Sha256 => &SHA256,
            DigestAlgorithm::Sha384 => &SHA384,
            DigestAlgorithm::Sha512 => &SHA512,
            _ => return Err(io::Error::other(format!("the digest {expected} is not SHA-2"))),
        };
        Ok(Self { context: Context::new(algorithm), expected: expected.clone() })
    }

    pub(crate) fn update(&mut self, bytes: &[u8]) {
        self.context.update(bytes);
    }

    pub(crate) fn check(&self) -> io::Result<()> {
        let actual = hex(self.context.clone().finish().as_ref());
        if actual == self.expected.digest() {
            return Ok(());
        }
        Err(io::Error::other(format!(
            "the content does not match its digest {}: it has {}:{actual}",
            self.expected,
            self.expected.algorithm()
        )))
    }
}

/// A reader that fails, in place of ending, if what it has read has the wrong digest.
pub(crate) struct Verified<R> {
    inner: R,
    verifier: Verifier,
}

impl<R> Verified<R> {
    pub(crate) fn new(inner: R, expected: &Digest) -> io::Result<Self> {
        Ok(Self { inner, verifier: Verifier::new(expected)? })
    }
}

impl<R: Read> Read for Verified<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.inner.read(buffer)?;
        if len == 0 && !buffer.is_empty() {
            self.verifier.check()?;
        }
        self.verifier.update(&buffer[..len]);
        Ok(len)
    }
}
