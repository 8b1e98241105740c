//! Debian's `docker-registry` on loopback, with TLS and a token service.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::certificates::Certificates;
use super::program::{run, spawn};
use super::server::{Request, Response, Server};

/// Long enough for an emulated machine.
const START_TIMEOUT: Duration = Duration::from_secs(600);
const TOKEN_SECONDS: u64 = 24 * 3600;
const SERVICE: &str = "fixture";

/// A registry that runs until it is dropped.
///
/// Anyone may pull from a repository below `public/`. All else needs [`Registry::LOGIN`] or
/// [`Registry::IDENTITY_TOKEN`].
pub struct Registry {
    process: Child,
    host: String,
    certificates: Certificates,
    _token_service: Server,
    directory: TempDir,
}

impl Registry {
    /// The one user and their password.
    pub const LOGIN: &str = "tester:pass:word";
    /// The same user's refresh token.
    pub const IDENTITY_TOKEN: &str = "refresh/token+1=";

    /// Starts the registry on a free port, and waits until it listens.
    pub fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let certificates = Certificates::generate();
        let issuer = Issuer::new(&certificates);
        let token_service =
            Server::start(Some(&certificates), move |request| issuer.answer(request));
        let config = json!({
            "version": "0.1",
            "log": {"level": "info", "accesslog": {"disabled": true}},
            "storage": {"filesystem": {"rootdirectory": directory.path().join("data")}},
            "http": {
                "addr": "127.0.0.1:0",
                "tls": {
                    "certificate": certificates.server_file(),
                    "key": certificates.server_key_file(),
                },
            },
            "auth": {"token": {
                "realm": format!("https://{}/token", token_service.host()),
                "service": SERVICE,
                "issuer": SERVICE,
                "rootcertbundle": certificates.ca_file(),
            }},
        });
        let config_file = directory.path().join("registry.yml");
        fs::write(&config_file, config.to_string()).unwrap();
        let log = File::create(directory.path().join("log")).unwrap();
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(config_file).stdout(log.try_clone().unwrap()).stderr(log);
        let process = spawn(&mut command, "docker-registry");

        let host = String::new();
        let mut registry =
            Self { process, host, certificates, _token_service: token_service, directory };
        registry.host = registry.wait_for_address();
        registry.write_client_files();
        registry
    }

    /// `127.0.0.1:PORT`, with which a reference starts.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// A value for `SSL_CERT_FILE`, which every user may read.
    pub fn ca_file(&self) -> PathBuf {
        self.certificates.ca_file()
    }

    /// A value for `DOCKER_CONFIG` that logs in, which every user may read.
    pub fn docker_config_dir(&self) -> PathBuf {
        self.directory.path().join("docker")
    }

    /// Pushes the only image of `layout` as `name`, such as `public/app:1`. Returns its reference.
    pub fn push(&self, layout: &Path, name: &str) -> String {
        self.push_with(layout, name, &[])
    }

    /// Pushes as [`Registry::push`] does, with more `flags` for `skopeo copy`.
    pub fn push_with(&self, layout: &Path, name: &str, flags: &[&str]) -> String {
        let reference = format!("{}/{name}", self.host);
        let mut skopeo = Command::new("skopeo");
        skopeo.args(["--insecure-policy", "copy", "--quiet", "--dest-creds", Self::LOGIN]);
        skopeo.arg("--dest-cert-dir").arg(self.directory.path().join("trusted")).args(flags);
        skopeo.arg(format!("oci:{}", layout.display())).arg(format!("docker://{reference}"));
        run(&mut skopeo, "skopeo");
        reference
    }

    fn wait_for_address(&mut self) -> String {
        let start = Instant::now();
        loop {
            let log = fs::read_to_string(self.directory.path().join("log")).unwrap();
            let rest = log.split_once("listening on ").unwrap_or_default().1;
            if let Some((address, _)) = rest.split_once(", tls") {
                return address.into();
            }
            let is_running = self.process.try_wait().unwrap().is_none();
            assert!(is_running && start.elapsed() < START_TIMEOUT, "no registry:\n{log}");
            thread::sleep(Duration::from_millis(20));
        }
    }

    fn write_client_files(&self) {
        let trusted = self.directory.path().join("trusted");
        fs::create_dir(&trusted).unwrap();
        fs::copy(self.ca_file(), trusted.join("ca.crt")).unwrap();

        let docker = self.docker_config_dir();
        let file = docker.join("config.json");
        let config = json!({"auths": {&self.host: {"auth": STANDARD.encode(Self::LOGIN)}}});
        fs::create_dir(&docker).unwrap();
        fs::write(&file, config.to_string()).unwrap();
        for (path, mode) in [(self.directory.path(), 0o755), (&docker, 0o755), (&file, 0o644)] {
            fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
        }
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        // These fail only if the registry has ended already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Signs JSON web tokens with the server's key, which the registry's authority vouches for.
struct Issuer {
    key: EcdsaKeyPair,
    header: Value,
}

impl Issuer {
    fn new(certificates: &Certificates) -> Self {
        let certificate = CertificateDer::from_pem_file(certificates.server_file()).unwrap();
        let key = PrivatePkcs8KeyDer::from_pem_file(certificates.server_key_file()).unwrap();
        let algorithm = &ECDSA_P256_SHA256_FIXED_SIGNING;
        let key = EcdsaKeyPair::from_pkcs8(algorithm, key.secret_pkcs8_der(), &SystemRandom::new());
        let header = json!({"typ": "JWT", "alg": "ES256", "x5c": [STANDARD.encode(certificate)]});
        Self { key: key.unwrap(), header }
    }

    fn answer(&self, request: &Request) -> Response {
        let login = format!("Basic {}", STANDARD.encode(Registry::LOGIN));
        let refreshes = request.method == "POST"
            && request.fields("grant_type") == ["refresh_token"]
            && request.fields("refresh_token") == [Registry::IDENTITY_TOKEN];
        let is_user = refreshes || request.header("authorization") == Some(&login);
        if !is_user && (request.method == "POST" || request.header("authorization").is_some()) {
            return Response::new(401, "");
        }
        let mut access = Vec::new();
        for scope in request.fields("scope") {
            let [kind, name, actions] = scope.split(':').collect::<Vec<_>>()[..] else { continue };
            let actions: Vec<_> = if is_user { actions.split(',').collect() } else { vec!["pull"] };
            if is_user || name.starts_with("public/") {
                access.push(json!({"type": kind, "name": name, "actions": actions}));
            }
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let token = self.sign(&json!({
            "iss": SERVICE,
            "aud": request.fields("service").first(),
            "exp": now + TOKEN_SECONDS,
            "access": access,
        }));
        let field = if refreshes { "access_token" } else { "token" };
        Response::new(200, json!({field: token, "expires_in": TOKEN_SECONDS}).to_string())
    }

    fn sign(&self, claims: &Value) -> String {
        let [header, claims] =
            [&self.header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string()));
        let signed = format!("{header}.{claims}");
        let signature = self.key.sign(&SystemRandom::new(), signed.as_bytes()).unwrap();
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature))
    }
}
