//! The credentials that `docker login` has left in `config.json`, or with a helper.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::process::{Command, Stdio};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde::Deserialize;

use super::settings;
use crate::error::{Error, Result, printable};

/// The key under which Docker keeps the credentials for Docker Hub.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Credentials {
    Anonymous,
    Password {
        user: String,
        password: String,
    },
    /// An OAuth 2 refresh token, for the registry's token service.
    IdentityToken(String),
    /// A bearer token, for the registry itself.
    RegistryToken(String),
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClientConfig {
    auths: Option<BTreeMap<String, Login>>,
    creds_store: Option<String>,
    cred_helpers: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct Login {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
    identitytoken: Option<String>,
    registrytoken: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HelperAnswer {
    username: String,
    secret: String,
}

/// Finds the credentials for `host`: with its own helper, the general one, or in the file.
pub(super) fn find(host: &str) -> Result<Credentials> {
    let Some(path) = settings::client_config_file() else {
        return Ok(Credentials::Anonymous);
    };
    let config: ClientConfig = settings::read(&path)?;
    let key = canonical_key(host);
    let helper = lookup(config.cred_helpers, key).or(config.creds_store);
    if let Some(helper) = helper.filter(|helper| !helper.is_empty()) {
        let program = format!("docker-credential-{helper}");
        match ask_helper(&program, key) {
            Ok(Some(credentials)) => return Ok(credentials),
            Ok(None) => log::debug!("{program} has no credentials for {host}"),
            // A public image needs none, and a helper that is gone should not stand in its way.
            Err(error) => log::warn!(
                "{program}, which {} names, gave no credentials for {host}: {}",
                path.display(),
                printable(&error.to_string())
            ),
        }
    }
    let Some(login) = lookup(config.auths, key) else {
        return Ok(Credentials::Anonymous);
    };
    login.credentials().ok_or_else(|| {
        Error::configuration(format_args!(
            "the \"auth\" of {host} in {} is not USER:PASSWORD in base64; run `docker login` again",
            path.display()
        ))
    })
}

/// The host of a key, which may be a URL. All of Docker Hub's names give the same.
fn canonical_key(key: &str) -> &str {
    let rest = key.split_once("://").map_or(key, |(_, rest)| rest);
    match rest.split('/').next().unwrap_or(rest) {
        "docker.io" | "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB_KEY,
        host => host,
    }
}

fn lookup<T>(map: Option<BTreeMap<String, T>>, key: &str) -> Option<T> {
    let mut map = map?;
    map.remove(key).or_else(|| {
        let (_, value) = map.into_iter().find(|(other, _)| canonical_key(other) == key)?;
        Some(value)
    })
}

impl Login {
    /// Returns `None` if `auth` is malformed.
    fn credentials(self) -> Option<Credentials> {
        let given = |field: Option<String>| field.filter(|text| !text.is_empty());
        if let Some(token) = given(self.registrytoken) {
            return Some(Credentials::RegistryToken(token));
        }
        if let Some(token) = given(self.identitytoken) {
            return Some(Credentials::IdentityToken(token));
        }
        if let Some(auth) = given(self.auth) {
            // `base64` wraps long lines, and Docker reads them.
            let pair = STANDARD_NO_PAD.decode(auth.replace(['\r', '\n', '='], "")).ok()?;
            let (user, password) = str::from_utf8(&pair).ok()?.split_once(':')?;
            return Some(Credentials::Password { user: user.into(), password: password.into() });
        }
        Some(match (given(self.username), self.password) {
            (Some(user), Some(password)) => Credentials::Password { user, password },
            _ => Credentials::Anonymous,
        })
    }
}

/// Runs a helper by the protocol of `docker-credential-helpers`.
fn ask_helper(program: &str, key: &str) -> io::Result<Option<Credentials>> {
    // The key is in the pipe before the helper starts, so one that never reads does no harm.
    let (stdin, mut request) = io::pipe()?;
    request.write_all(key.as_bytes())?;
    drop(request);
    let output = Command::new(program).arg("get").stdin(stdin).stderr(Stdio::piped()).output()?;
    if !output.status.success() {
        let message =
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        if message.contains("credentials not found") {
            return Ok(None);
        }
        return Err(io::Error::other(format!("{}: {}", output.status, message.trim())));
    }
    let answer: HelperAnswer = serde_json::from_slice(&output.stdout)
        .map_err(|_| io::Error::other("its answer is not JSON with a Username and a Secret"))?;
    Ok(match answer.username.as_str() {
        _ if answer.secret.is_empty() => None,
        "<token>" => Some(Credentials::IdentityToken(answer.secret)),
        _ => Some(Credentials::Password { user: answer.username, password: answer.secret }),
    })
}
