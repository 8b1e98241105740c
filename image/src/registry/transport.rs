//! HTTP to a registry and the hosts that it points to: TLS, proxies, timeouts and redirects.

use std::collections::HashMap;
use std::io::Read;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{fs, io};

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::Deserialize;
use ureq::http::{Request, Uri, header};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};
use ureq::{Agent, Body};

use super::retry::{Failure, parse_retry_after};
use super::{proxy, settings, url};
use crate::error::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a server may stay silent. A whole download may take any time.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 10;
const MAX_ERROR_LEN: u64 = 4096;

pub(super) struct Transport {
    /// The registry, as `SCHEME://HOST[:PORT]` and a mirror's path.
    pub base: Uri,
    tls: TlsConfig,
    /// One agent, with its connections, for each proxy.
    agents: Mutex<HashMap<Option<ureq::Proxy>, Agent>>,
    /// Until a server has answered, a failure to connect is more likely a mistake than a fault.
    has_connected: AtomicBool,
}

/// An answer that is no redirect, and the URL that gave it.
pub(super) struct Response {
    pub url: Uri,
    pub http: ureq::http::Response<Body>,
}

impl Transport {
    /// Trusts the system's authorities, and those that Docker has for this registry.
    pub(super) fn new(base: Uri) -> Result<Self> {
        let system = rustls_native_certs::load_native_certs();
        for error in system.errors {
            log::warn!("cannot load trusted certificates: {error}");
        }
        let mut roots = system.certs;
        roots.extend(docker_certificates(url::authority(&base))?);
        let roots: Vec<_> = roots.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(crypto_provider())
            .root_certs(RootCerts::new_with_certs(&roots))
            .build();
        Ok(Self { base, tls, agents: Mutex::default(), has_connected: AtomicBool::new(false) })
    }

    /// Whether the registry answers, or at least shows a certificate, by TLS.
    pub(super) fn speaks_tls(&self) -> Result<bool> {
        match self.agent(&self.base)?.get(format!("{}v2/", self.base)).call() {
            Err(error) if !is_certificate_error(&error) => {
                log::debug!("{} does not answer by TLS: {error}", url::authority(&self.base));
                Ok(false)
            }
            _ => Ok(true),
        }
    }

    /// Sends a GET, or a POST if there is a `form`, and follows redirects. Only the origin of
    /// `start` is shown `authorization` and the form.
    pub(super) fn send(
        &self,
        start: &Uri,
        headers: &[(&str, &str)],
        authorization: Option<&str>,
        form: Option<&str>,
    ) -> Result<Response, Failure> {
        let mut target = start.clone();
        for _ in 0..=MAX_REDIRECTS {
            self.check_scheme(&target)?;
            let is_trusted = url::is_same_origin(start, &target);
            let mut request = Request::get(&target);
            for &(name, value) in headers {
                request = request.header(name, value);
            }
            if is_trusted && let Some(authorization) = authorization {
                request = request.header(header::AUTHORIZATION, authorization);
            }
            let agent = self.agent(&target)?;
            let result = match form {
                Some(form) if is_trusted => {
                    let request = request
                        .method("POST")
                        .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
                    agent.run(request.body(form).map_err(Error::origin)?)
                }
                _ => agent.run(request.body(()).map_err(Error::origin)?),
            };
            let http = result.map_err(|error| self.classify(&error, &target, &agent))?;
            self.has_connected.store(true, Ordering::Relaxed);
            let response = Response { url: target, http };
            if !matches!(response.status(), 301..=303 | 307 | 308) {
                return Ok(response);
            }
            let location = response.header("location");
            target = location.and_then(|to| url::join(&response.url, to)).ok_or_else(|| {
                Error::origin(format_args!("{} redirects to no valid URL", response.host()))
            })?;
        }
        let host = url::authority(start);
        Err(Error::origin(format_args!("{host} redirects more than {MAX_REDIRECTS} times")).into())
    }

    /// Allows plain HTTP from loopback to loopback, and where the user gave such a mirror.
    fn check_scheme(&self, target: &Uri) -> Result<()> {
        let allows_http = match url::is_loopback(&self.base) {
            true => url::is_loopback(target),
            false => !url::is_https(&self.base),
        };
        if url::is_https(target) || allows_http {
            return Ok(());
        }
        Err(Error::origin(format_args!(
            "{} points to http://{}, but plain HTTP is only for loopback",
            url::authority(&self.base),
            url::authority(target)
        )))
    }

    fn agent(&self, target: &Uri) -> Result<Agent> {
        let proxy = proxy::for_url(target)?;
        let mut agents = self.agents.lock().unwrap_or_else(PoisonError::into_inner);
        let agent = agents.entry(proxy.clone()).or_insert_with(|| {
            let config = Agent::config_builder()
                .tls_config(self.tls.clone())
                .proxy(proxy)
                .user_agent(concat!("turnstile/", env!("CARGO_PKG_VERSION")))
                .http_status_as_error(false)
                .max_redirects(0)
                .timeout_connect(Some(CONNECT_TIMEOUT))
                .timeout_per_read(Some(IDLE_TIMEOUT))
                .timeout_per_write(Some(IDLE_TIMEOUT))
                .build();
            Agent::with_parts(config, DefaultConnector::new(), BlockingResolver)
        });
        Ok(agent.clone())
    }

    fn classify(&self, error: &ureq::Error, target: &Uri, agent: &Agent) -> Failure {
        let mut message = format!("cannot reach {}", url::authority(target));
        if let Some(proxy) = agent.config().proxy() {
            message += &format!(" through the proxy {}:{}", proxy.host(), proxy.port());
        }
        match error {
            ureq::Error::Io(cause) => message += &format!(": {cause}"),
            cause => message += &format!(": {cause}"),
        }
        if is_certificate_error(error) {
            let registry = url::authority(&self.base);
            return Failure::Permanent(Error::origin(format_args!(
                "{message}; to trust its authority, put that certificate in \
                 ~/.config/docker/certs.d/{registry}/ca.crt"
            )));
        }
        if let Some(rustls::Error::InvalidMessage(_)) = tls_error(error) {
            message += "; it seems to speak plain HTTP, which is only for loopback";
            return Failure::Permanent(Error::origin(message));
        }
        if was_cut(error) || self.has_connected.load(Ordering::Relaxed) {
            return Failure::transient(Error::origin(message));
        }
        Failure::Permanent(Error::origin(message))
    }
}

/// Looks names up on the caller's thread, within the system resolver's own timeout. To keep one
/// of its own, as it does for a proxy's name, `ureq` would start a thread that it never joins.
#[derive(Debug)]
struct BlockingResolver;

impl Resolver for BlockingResolver {
    fn resolve(
        &self,
        url: &Uri,
        config: &ureq::config::Config,
        _: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        DefaultResolver::default().resolve(url, config, NextTimeout::default())
    }
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc is slow to build")]
pub(crate) fn crypto_provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn was_cut(error: &ureq::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    let ureq::Error::Io(cause) = error else { return false };
    matches!(cause.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

fn tls_error(error: &ureq::Error) -> Option<&rustls::Error> {
    match error {
        ureq::Error::Rustls(error) => Some(error),
        ureq::Error::Io(error) => error.get_ref()?.downcast_ref(),
        _ => None,
    }
}

fn is_certificate_error(error: &ureq::Error) -> bool {
    matches!(tls_error(error), Some(rustls::Error::InvalidCertificate(_)))
}

/// The certificates in `certs.d/HOST/*.crt`.
fn docker_certificates(host: &str) -> Result<Vec<CertificateDer<'static>>> {
    let mut certificates = Vec::new();
    for directory in settings::engine_directories() {
        // Most registries have no such directory.
        let Ok(entries) = fs::read_dir(directory.join("certs.d").join(host)) else { continue };
        for path in entries.flatten().map(|entry| entry.path()) {
            if path.extension().is_none_or(|extension| extension != "crt") {
                continue;
            }
            match CertificateDer::pem_file_iter(&path)
                .and_then(Iterator::collect::<Result<Vec<_>, _>>)
            {
                Ok(found) if found.is_empty() => log::warn!("{} is not PEM", path.display()),
                Ok(found) => certificates.extend(found),
                Err(error) => {
                    let path = path.display();
                    return Err(Error::configuration(format_args!("cannot read {path}: {error}")));
                }
            }
        }
    }
    Ok(certificates)
}

/// The body of a failure (distribution specification, "Error Codes").
#[derive(Deserialize)]
struct ErrorBody {
    errors: Vec<ErrorInfo>,
}

#[derive(Deserialize)]
struct ErrorInfo {
    message: String,
}

impl Response {
    pub(super) fn status(&self) -> u16 {
        self.http.status().as_u16()
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.http.headers().get(name)?.to_str().ok()
    }

    pub(super) fn host(&self) -> &str {
        url::authority(&self.url)
    }

    /// Reads the whole body, which may have up to `max_len` bytes.
    pub(super) fn into_bytes(mut self, max_len: u64) -> Result<Vec<u8>, Failure> {
        let mut body = Vec::new();
        let result = self.http.body_mut().as_reader().take(max_len + 1).read_to_end(&mut body);
        let host = self.host();
        match result {
            Ok(len) if len as u64 > max_len => {
                Err(Error::origin(format_args!("{host} sent more than {max_len} bytes")).into())
            }
            Ok(_) => Ok(body),
            Err(error) => Err(Failure::transient(Error::origin(format_args!(
                "the answer of {host} broke off: {error}"
            )))),
        }
    }

    /// Describes an answer that is no success. `advice` is added for a refusal.
    pub(super) fn into_failure(mut self, advice: &str) -> Failure {
        let mut message = format!("{} answered {}", self.host(), self.http.status());
        let body = self.http.body_mut().as_reader().take(MAX_ERROR_LEN);
        if let Ok(ErrorBody { errors }) = serde_json::from_reader(body)
            && let Some(first) = errors.first()
        {
            message += &format!(": {}", first.message);
        }
        match self.status() {
            408 | 429 | 500 | 502..=504 | 520..=524 => {
                let after = self.header("retry-after").and_then(parse_retry_after);
                Failure::Transient { error: Error::origin(message), after }
            }
            401 | 403 => Failure::Permanent(Error::origin(format_args!("{message}; {advice}"))),
            _ => Failure::Permanent(Error::origin(message)),
        }
    }
}
