//! A certificate authority of a test's own.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::program::run;

/// An authority, and its certificate for `127.0.0.1`, `localhost`, `registry.test` and
/// `registry-1.docker.io`. The last two are for a proxy on loopback to stand in for.
pub struct Certificates {
    directory: TempDir,
}

impl Certificates {
    /// Makes both with `openssl`.
    pub fn generate() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let new_certificate = |arguments: &str| {
            let mut openssl = Command::new("openssl");
            openssl.args("req -x509 -nodes -days 2 -config /dev/null".split(' '));
            openssl.args("-newkey ec -pkeyopt ec_paramgen_curve:P-256".split(' '));
            run(openssl.args(arguments.split(' ')).current_dir(&directory), "openssl");
        };
        new_certificate(
            "-subj /CN=authority -keyout ca.key -out ca.crt \
             -addext basicConstraints=critical,CA:TRUE",
        );
        new_certificate(
            "-subj /CN=server -keyout server.key -out server.pem -CA ca.crt -CAkey ca.key -addext \
             subjectAltName=IP:127.0.0.1,DNS:localhost,DNS:registry.test,DNS:registry-1.docker.io",
        );
        let certificates = Self { directory };
        // A test may pull as another user.
        fs::set_permissions(&certificates.directory, Permissions::from_mode(0o755)).unwrap();
        fs::set_permissions(certificates.ca_file(), Permissions::from_mode(0o644)).unwrap();
        certificates
    }

    /// The authority's certificate, in PEM, which every user may read.
    pub fn ca_file(&self) -> PathBuf {
        self.directory.path().join("ca.crt")
    }

    pub(super) fn server_file(&self) -> PathBuf {
        self.directory.path().join("server.pem")
    }

    pub(super) fn server_key_file(&self) -> PathBuf {
        self.directory.path().join("server.key")
    }
}
